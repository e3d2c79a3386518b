"""The driver calls that libcuda.c hands over: loading modules, and running each launch in the sanitizing simulator."""

import ctypes
import dataclasses
from collections.abc import Callable
from typing import Any

from cupy_backends.cuda.api import runtime

from opgen.runtime import simulator
from standin import cubins, machine, record
from standin.machine import StandinError

_ERROR_BYTES = 8191  # what `last_error` holds in libcuda.c
_DEFAULT_SHARED = 48 * 1024
_MAX_DYNAMIC_SHARED = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


@dataclasses.dataclass
class _Function:
    name: str
    device: int
    source: str
    parameters: list[cubins.Parameter]
    c_name: ctypes.Array[ctypes.c_char]
    static_shared: int
    most_dynamic_shared: int


_modules: dict[int, tuple[int, cubins.Cubin]] = {}
_functions: dict[int, _Function] = {}
_handles: dict[tuple[int, str], int] = {}  # a module has one function of each name, whose attributes last
_callbacks: list[object] = []


def connect(library: ctypes.CDLL) -> None:
    """Sets the function pointers that libcuda.c calls."""
    handle, address = ctypes.c_int64, ctypes.c_void_p
    library.standin_last_error.restype = address

    def serve(name: str, handler: Callable[..., int], *parameter_types: Any) -> None:
        def guarded(*args: Any) -> int:
            try:
                return handler(*args)
            except BaseException as error:  # none can cross the C frames, so each becomes the driver's error string
                message = f"{type(error).__name__}: {error}".encode()[:_ERROR_BYTES].decode(errors="ignore").encode()
                ctypes.memmove(library.standin_last_error(), message, len(message) + 1)
                return -1

        _callbacks.append(callback := ctypes.CFUNCTYPE(ctypes.c_int64, *parameter_types)(guarded))
        address.in_dll(library, f"standin_{name}").value = ctypes.cast(callback, address).value

    serve("load_module", _load_module, address)
    serve("get_function", _get_function, handle, ctypes.c_char_p)
    serve("launch", _launch, handle, ctypes.POINTER(ctypes.c_uint), ctypes.c_uint64, address, address)
    serve("function_name", lambda function: ctypes.addressof(_functions[function].c_name), handle)
    serve("parameter", _parameter, handle, ctypes.c_size_t)
    serve("set_attribute", _set_attribute, handle, ctypes.c_int, ctypes.c_int)


def _load_module(image: int) -> int:
    cubin, device = cubins.read(image), runtime.getDevice()
    if cubin.architecture != machine.ARCHITECTURES[device]:
        raise StandinError(f"device {device} is sm_{machine.ARCHITECTURES[device]}, not sm_{cubin.architecture}")
    handle = next(machine.handles)
    _modules[handle] = device, cubin
    return handle


def _get_function(module: int, c_name: bytes) -> int:
    (device, cubin), name = _modules[module], c_name.decode()
    if name not in cubin.kernels:
        raise StandinError(f"the module has no kernel {name!r}")
    handle, static = _handles.setdefault((module, name), next(machine.handles)), cubin.static_shared.get(name, 0)
    label = ctypes.create_string_buffer(c_name)
    function = _Function(name, device, cubin.source, cubin.kernels[name], label, static, _DEFAULT_SHARED - static)
    _functions.setdefault(handle, function)
    return handle


def _set_attribute(handle: int, attribute: int, value: int) -> int:
    function = _functions[handle]
    if attribute != _MAX_DYNAMIC_SHARED:
        raise StandinError(f"the stand-in cannot set a function's attribute {attribute}")
    if not 0 <= value <= machine.SHARED_BYTES[function.device] - function.static_shared:
        raise StandinError(f"the device cannot give {function.name} {value} bytes of dynamic shared memory")
    function.most_dynamic_shared = value
    return 0


def _parameter(function: int, index: int) -> int:
    offset, size = _functions[function].parameters[index]
    return offset << 32 | size


def _launch(handle: int, geometry: Any, stream: int, params: int | None, extra: int | None) -> int:
    function, device = _functions[handle], runtime.getDevice()
    grid, grid_y, grid_z, block, block_y, block_z, shared = geometry[:7]
    if (grid_y, grid_z, block_y, block_z) != (1, 1, 1, 1):
        raise StandinError("the simulator runs only one-dimensional launches")
    if shared > (most := function.most_dynamic_shared):
        raise StandinError(f"{function.name} may have {most} bytes of dynamic shared memory, not {shared}")
    if not (0 < grid < 2**31 and 0 < block <= 1024):
        raise StandinError(f"{grid} blocks of {block} threads is not a valid launch")
    if function.device != device:
        raise StandinError(f"{function.name} was loaded on device {function.device}, but device {device} is current")
    if (queue := machine.stream(stream)) and queue.device != device:
        raise StandinError(f"the stream belongs to device {queue.device}, but device {device} is current")
    args = record.read_arguments(function.parameters, params, extra)
    launch = record.Launch(function.name, device, stream, grid, block, shared, args)
    for launches in list(record.recorders.values()):
        launches.append(launch)
    machine.submit(stream, lambda: _execute(function.source, launch))
    return 0


def _execute(source: str, launch: record.Launch) -> None:
    """Runs a launch, which may touch only the live allocations of its device that its pointer arguments lead into."""
    kernel = simulator.load(source, checked=True).kernel(launch.name)
    reached: dict[machine.Allocation, str] = {}  # this also keeps their memory alive during the run
    for index, (code, data) in enumerate(zip(kernel.formats, launch.args, strict=True)):
        if code == "P" and (pointer := int.from_bytes(data, "little")):
            allocation = machine.find(pointer)
            if allocation is None or allocation.device not in (launch.device, None):
                raise StandinError(
                    f"{launch.name}: argument {index}, {pointer:#x}, points to no live memory of device {launch.device}"
                )
            reached.setdefault(allocation, f"argument {index}")
        elif code == "s":  # a table, any of whose words may be a pointer
            words = {int.from_bytes(data[start : start + 8], "little") for start in range(0, len(data), 8)}
            found = filter(None, (machine.find(word) for word in words if word >> 24))
            reached |= {a: f"argument {index}" for a in found if a.device == launch.device}
    buffers = [simulator.Buffer(name, a.address, a.nbytes, True, False) for a, name in reached.items()]
    kernel.launch_packed(launch.grid, launch.block, launch.args, buffers, launch.shared)
