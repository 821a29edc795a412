"""MiniMax H3s that were trained with VSA."""

import re
from pathlib import Path
from typing import Any

from fovea._sparse import Vsa, _calibration
from fovea.config._values import fraction, within
from fovea.integrations._diffusers import source_of
from fovea.integrations._models._gates import GatedAdapter
from fovea.integrations._processor import Gate

#: FastVideo's record of how a checkpoint is to be run, beside the transformer's folder.
_CONTRACT = "fastvideo_inference.json"
_TILES = {64: (4, 4, 4), 128: (4, 4, 8), 256: (4, 8, 8)}
# diffusers downloads only the components' folders. These are the releases' contracts, by name.
_RELEASES: dict[str, dict[str, object]] = {
    "Omni": {"vsa_sparsity": 0.9, "vsa_tile_size": 128, "vsa_ref_keep_rate": 0.1},
    "8-Step-V2": {"vsa_sparsity": 0.8, "vsa_tile_size": 64},
    "Preview": {"vsa_sparsity": 0.9, "vsa_tile_size": 64},
}


class FastH3(GatedAdapter):
    """The part of H3's adapter that is about such checkpoints."""

    blocks, self_attention = "transformer_blocks", "attn"
    fingerprint = "proj_out.bias"

    def empty_gate(self, attn: Any) -> Gate:
        return Gate(self.model.config.hidden_size, attn.inner_dim, bias=False, device="meta")

    def released_method(self) -> Vsa:
        folders = [self.stored_gates.folder.absolute()] if self.stored_gates else []
        for path in (each / _CONTRACT for own in folders for each in (own, own.parent)):
            if path.is_file() and (method := _read_contract(path)) is not None:
                return method
        for name, contract in _RELEASES.items():
            if re.search(rf"(?i)FastH3[^/]*-{name}", source_of(self.model)):
                return _method(contract)
        raise ValueError(
            f"{self.name} has VSA gates, but no {_CONTRACT} says how it was trained; give the "
            "sparsity and tile, as in sparse: {algorithm: vsa, sparsity: 0.8, tile: [4, 4, 4]}"
        )


def _read_contract(path: Path) -> Vsa | None:
    with within(f"{path}: "):
        contract = _calibration._fields("the file", _calibration._read(path))
        return None if contract.get("vsa_sparsity") is None else _method(contract)


def _method(contract: dict[str, object]) -> Vsa:
    size = _calibration._number("vsa_tile_size", contract.get("vsa_tile_size"))
    if size not in _TILES:
        raise ValueError(f"vsa_tile_size is {size:g}; expected 64, 128 or 256")
    kept = contract.get("vsa_ref_keep_rate")
    return Vsa(
        fraction("vsa_sparsity", contract["vsa_sparsity"]),
        _TILES[int(size)],
        # Without a rate, FastVideo keeps the references whole.
        reference_sparsity=0.0 if kept is None else 1 - fraction("vsa_ref_keep_rate", kept),
    )
