"""Morgan fingerprints by RDKit, as packed bits."""

import importlib.util
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from metadeconf.data.cache import Arrays, CachePlace, cached_in, digest
from metadeconf.errors import require

BITS, RADIUS = 1024, 2
# Raise this when the same SMILES would give other arrays, so that old caches are not read.
_RECIPE = 1
_CHUNK = 2000


class Fingerprints(NamedTuple):
    """For each SMILES: `[BITS / 8]` bytes, and a name for its compound, or "" if it did not parse.

    Two spellings of one compound get the same name.
    """

    packed: np.ndarray
    compounds: np.ndarray


def fingerprints(smiles: Sequence[str], cache: CachePlace = True) -> Fingerprints:
    """Computes each distinct SMILES once, on all cores."""
    require(
        importlib.util.find_spec("rdkit") and importlib.util.find_spec("joblib"),
        'Fingerprints need RDKit; install the drug extra (pip install ".[drug]" in a clone).',
    )
    places = {text: place for place, text in enumerate(sorted(set(smiles)))}
    distinct = list(places)
    name = digest(_RECIPE, BITS, RADIUS, importlib.import_module("rdkit").__version__, distinct)
    arrays = cached_in(cache, f"fingerprints-{name}", lambda: _in_parallel(distinct))
    rows = np.array([places[text] for text in smiles], int)
    return Fingerprints(arrays["packed"][rows], arrays["compounds"][rows])


def unpacked(packed: jax.Array) -> jax.Array:
    return jnp.unpackbits(packed, axis=-1).astype(jnp.float32)


def _in_parallel(smiles: list[str]) -> Arrays:
    import joblib

    chunks = [smiles[start : start + _CHUNK] for start in range(0, len(smiles) or 1, _CHUNK)]
    parallel = joblib.Parallel(min(len(chunks), joblib.cpu_count()), return_as="generator")
    parts = []
    with tqdm(desc="Fingerprints", total=len(smiles), unit="SMILES", leave=False, delay=2) as bar:
        for part in parallel(map(joblib.delayed(_of_chunk), chunks)):
            parts.append(part)
            bar.update(len(part.packed))
    return Fingerprints(*map(np.concatenate, zip(*parts, strict=True)))._asdict()


def _of_chunk(smiles: list[str]) -> Fingerprints:
    from rdkit import Chem, rdBase
    from rdkit.Chem import rdFingerprintGenerator

    generator = rdFingerprintGenerator.GetMorganGenerator(radius=RADIUS, fpSize=BITS)
    packed, compounds = np.zeros((len(smiles), BITS // 8), np.uint8), [""] * len(smiles)
    with rdBase.BlockLogs():
        for index, text in enumerate(smiles):
            # RDKit would stop at a space or a foreign character, and give half a molecule.
            whole = text.isascii() and len(text.split()) == 1
            if whole and (molecule := Chem.MolFromSmiles(text)):
                packed[index] = np.packbits(generator.GetFingerprintAsNumPy(molecule))
                compounds[index] = digest(Chem.MolToSmiles(molecule))
    return Fingerprints(packed, np.array(compounds, str))
