"""Pictures of measurements. Import them late, since matplotlib is slow to load."""

from pathlib import Path

from matplotlib.figure import Figure

from fovea._files import replacing

# Okabe and Ito's palette, which colour-blind readers can tell apart.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#56B4E9", "#CC79A7", "#D55E00", "#F0E442", "#000000")
INK, FAINT = "#1F2328", "#59636E"


def save(figure: Figure, caption: str, path: Path, *, dpi: int = 160, size: float = 8.5) -> None:
    figure.supxlabel(caption, size=size, color=FAINT)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=dpi, facecolor="white")
