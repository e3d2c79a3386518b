"""Opens the Jinja templates."""

import functools

import jinja2


@functools.cache
def template(folder: str, name: str) -> jinja2.Template:
    """A template of HTML escapes every value, unless that is marked as safe."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("opgen.templates", folder),
        undefined=jinja2.StrictUndefined,
        autoescape=jinja2.select_autoescape(["html.j2"]),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(name)
