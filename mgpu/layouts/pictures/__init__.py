"""Pictures of layouts, of their conversions and of their bank conflicts."""

from mgpu.layouts.pictures.banks import draw_banks
from mgpu.layouts.pictures.conversion import draw_conversion
from mgpu.layouts.pictures.ownership import draw
from mgpu.layouts.pictures.picture import Picture

__all__ = ["Picture", "draw", "draw_banks", "draw_conversion"]
