"""Self-contained HTML pages. Whatever a template is given stays text."""

import base64
import io
from typing import Any

import jinja2
from PIL import Image


def encode(image: Image.Image, kind: str = "png") -> bytes:
    """The image as a file's bytes. `kind` is png, or jpeg for photographs."""
    image.convert("RGB").save(buffer := io.BytesIO(), kind)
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


def render(template: str, **values: Any) -> str:
    """A file in templates/. One that extends base.html needs a `title`, and fills `body`."""
    return ENVIRONMENT.get_template(template).render(values)
