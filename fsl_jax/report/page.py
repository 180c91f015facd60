"""Self-contained HTML pages. Whatever a template is given stays text."""

import base64
import hashlib
import io
from importlib.resources import files
from typing import Any

import jinja2
from PIL import Image


def encode(image: Image.Image, kind: str = "png") -> bytes:
    """The image as a file's bytes. `kind` is png, or jpeg for photographs."""
    (image if kind == "png" else image.convert("RGB")).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def data_uri(image: Image.Image, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(encode(image, kind)).decode()}"


ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("fsl_jax.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
ENVIRONMENT.filters["data_uri"] = data_uri


def render(template: str, script: str = "", **values: Any) -> str:
    """A file in templates/. One that extends base.html needs a `title`, and fills `body`.

    `script` names another file there. The page lets no other code run.
    """
    code = script and files("fsl_jax.report").joinpath("templates", script).read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
    return ENVIRONMENT.get_template(template).render(values, script=code, script_digest=digest)
