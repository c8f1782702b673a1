"""Choose the font in which a text is drawn on an image."""

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def line_and_font(text: str, size: float) -> tuple[str, Font]:
    """Return `text` as one line that can be drawn, and a font of `size` pixels that has its characters."""
    line = " ".join(text.split())
    if line.isascii():  # all that Pillow's own font has
        return line, ImageFont.load_default(size)
    from runner.charts import with_font  # matplotlib is slow to import

    line, file = with_font(line)
    return line, ImageFont.truetype(file, size)
