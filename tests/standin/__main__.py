"""Python on the stand-in: `python tests/standin (script.py | -m module | -c code) [args]`."""

import runpy
import sys
from pathlib import Path


def main() -> None:
    sys.path[0] = str(Path(__file__).resolve().parent.parent)
    import standin

    standin.install()
    match sys.argv[1:]:
        case ["-m", module, *args]:
            sys.argv[1:] = args
            sys.path.insert(0, "")
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *args]:
            sys.argv[:] = ["-c", *args]
            sys.path.insert(0, "")
            exec(code, {"__name__": "__main__"})
        case [script, *args] if not script.startswith("-"):
            sys.argv[1:] = args
            sys.path.insert(0, str(Path(script).resolve().parent))
            runpy.run_path(script, run_name="__main__")
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
