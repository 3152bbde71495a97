"""Computes molecules' fingerprints and descriptors from SMILES, with RDKit."""

import contextlib
import importlib.util
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from metadeconf.base.errors import require
from metadeconf.sources.cache import Arrays, CachePlace, cached_in, digest

# The Morgan fingerprint's length and radius, which are the common setting known as ECFP4.
BITS, RADIUS = 1024, 2
# Raise this when the same SMILES would give other arrays, so that old caches are not read.
_RECIPE = 3
# The number of SMILES in one parallel job, a rule of thumb.
_CHUNK = 2000
# The length of each count fingerprint, which equals RDKit's default.
_COUNT_BITS = 2048
# Properties that are quick to compute, each with its rough spread among drug-like molecules.
_DESCRIPTORS = {
    **{"amw": 100, "NumHeavyAtoms": 7, "NumHeteroatoms": 3, "CrippenMR": 28, "CrippenClogP": 1.6},
    **{"tpsa": 35, "lipinskiHBA": 2.3, "lipinskiHBD": 1.4, "NumRotatableBonds": 3},
    **{"NumAmideBonds": 1, "FractionCSP3": 0.2, "NumRings": 1.2, "NumAromaticRings": 1.1},
    **{"NumAliphaticRings": 1.1, "NumHeterocycles": 1.2, "NumAromaticHeterocycles": 1},
}
# RDKit would stop at a space or a foreign character, and give half a molecule. Only the extensions
# of CXSMILES may follow a space.
_CLEAN_SMILES = re.compile(r"\s*[!-~]+(?:\s+\|[ -~]*\|(?: [ -~]*)?)?\s*")


class Fingerprints(NamedTuple):
    """Holds the Morgan fingerprint and the compound of each SMILES.

    Attributes:
        packed: The fingerprints as packed bits, `[molecules, 128]`, which `unpackbits` of NumPy or
            JAX expands along the last axis.
        compounds: A hash of the canonical SMILES, so that two spellings of one compound match. It
            is "" for a SMILES that did not parse.
    """

    packed: np.ndarray
    compounds: np.ndarray


class Descriptions(NamedTuple):
    """Holds the fields of `Fingerprints` for each distinct SMILES, and further features.

    Attributes:
        counts: Three count fingerprints as packed bits, `[molecules, 3, bytes]`: Morgan's of atoms,
            Morgan's of pharmacophore features, and atom pairs. RDKit encodes a count as a few bits.
        descriptors: Measures of size, polarity, flexibility and rings, each divided by about its
            standard deviation, `[molecules, descriptors]`.
    """

    packed: np.ndarray
    compounds: np.ndarray
    counts: np.ndarray
    descriptors: np.ndarray


def fingerprints(
    smiles: Sequence[str], cache: CachePlace = True, standard: bool = False
) -> Fingerprints:
    """Computes each molecule's Morgan fingerprint, of radius 2 and 1,024 bits (ECFP4).

    Each distinct SMILES is computed once, on all cores. It needs RDKit, from the `drug` extra.

    Args:
        smiles: The molecules. One that does not parse gets a fingerprint of zeros.
        cache: Where the result is kept for later calls: a folder, True for the library's cache
            folder, or False for nowhere.
        standard: Describe the uncharged parent molecule, without its salts and solvents, and
            distinguish stereoisomers.

    Returns:
        `Fingerprints`, with a row for each SMILES.

    Example:
        >>> import metadeconf as md
        >>> import numpy as np
        >>> molecules = md.data.fingerprints(["CCO", "OCC", "c1ccccc1"], cache=False)
        >>> np.unpackbits(molecules.packed, axis=-1).shape
        (3, 1024)
        >>> (molecules.compounds == molecules.compounds[0]).tolist()  # Ethanol is there twice.
        [True, True, False]
    """
    described, places = descriptions(smiles, cache, standard)
    return Fingerprints(described.packed[places], described.compounds[places])


def descriptions(
    smiles: Sequence[str], cache: CachePlace, standard: bool = True, whole: bool = False
) -> tuple[Descriptions, np.ndarray]:
    """Returns the features of the distinct SMILES, and each given SMILES's index among them.

    `standard` is as in `fingerprints`, and counts and descriptors are empty without it. With
    `whole`, a molecule is not reduced to its parent, so a mixture keeps all of its parts.
    """
    require(
        importlib.util.find_spec("rdkit") and importlib.util.find_spec("joblib"),
        'Fingerprints need RDKit; install the drug extra (pip install ".[drug]" in a clone).',
    )
    places = {text: place for place, text in enumerate(sorted(set(smiles)))}
    distinct = list(places)
    name = digest(
        _RECIPE,
        BITS,
        RADIUS,
        (standard, whole),
        importlib.import_module("rdkit").__version__,
        distinct,
    )
    arrays = cached_in(
        cache, f"fingerprints-{name}", lambda: _in_parallel(distinct, standard, whole)
    )
    return Descriptions(**arrays), np.array([places[text] for text in smiles], int)


def _in_parallel(smiles: list[str], standard: bool, whole: bool) -> Arrays:
    """Describes the SMILES in chunks on all cores, and returns the fields of `Descriptions`."""
    import joblib
    from tqdm import tqdm  # The library's core imports this module, and runs without tqdm.

    chunks = [smiles[start : start + _CHUNK] for start in range(0, len(smiles) or 1, _CHUNK)]
    parallel = joblib.Parallel(min(len(chunks), joblib.cpu_count()), return_as="generator")
    parts = []
    with tqdm(
        desc="Fingerprints", total=len(smiles), unit="SMILES", leave=False, delay=2, disable=None
    ) as bar:
        for part in parallel(
            joblib.delayed(_describe_chunk)(chunk, standard, whole) for chunk in chunks
        ):
            parts.append(part)
            bar.update(len(part.packed))
    return Descriptions(*map(np.concatenate, zip(*parts, strict=True)))._asdict()


def _describe_chunk(smiles: list[str], standard: bool, whole: bool) -> Descriptions:
    """Describes one chunk of SMILES. One that does not parse gets zeros and an empty compound."""
    from rdkit import Chem, rdBase
    from rdkit.Chem import rdFingerprintGenerator, rdMolDescriptors

    generator = rdFingerprintGenerator.GetMorganGenerator(
        radius=RADIUS, fpSize=BITS, includeChirality=standard
    )
    counters, properties = _count_generators(), rdMolDescriptors.Properties(list(_DESCRIPTORS))
    packed, compounds = np.zeros((len(smiles), BITS // 8), np.uint8), [""] * len(smiles)
    counts = np.zeros((len(smiles), len(counters) * standard, _COUNT_BITS // 8), np.uint8)
    descriptors = np.zeros((len(smiles), len(_DESCRIPTORS) * standard), np.float32)
    with rdBase.BlockLogs():
        parent = _parent_maker() if standard and not whole else lambda molecule: molecule
        for index, text in enumerate(smiles):
            molecule = Chem.MolFromSmiles(text) if _CLEAN_SMILES.fullmatch(text) else None
            with contextlib.suppress(Chem.MolSanitizeException):
                molecule = molecule and parent(molecule)
            if molecule:
                packed[index] = np.packbits(generator.GetFingerprintAsNumPy(molecule))
                compounds[index] = digest(Chem.MolToSmiles(molecule))
            if molecule and standard:
                bits = [counter.GetFingerprintAsNumPy(molecule) for counter in counters]
                counts[index] = np.packbits(bits, axis=-1)
                values = list(properties.ComputeProperties(molecule))
                descriptors[index] = np.divide(values, list(_DESCRIPTORS.values()))
    return Descriptions(packed, np.array(compounds, str), counts, descriptors)


def _count_generators() -> list[Any]:
    """Returns RDKit's generators of the three count fingerprints in `Descriptions.counts`."""
    from rdkit.Chem import rdFingerprintGenerator as makers

    options = {"fpSize": _COUNT_BITS, "countSimulation": True}
    features = makers.GetMorganFeatureAtomInvGen()
    return [
        makers.GetMorganGenerator(RADIUS, includeChirality=True, **options),
        makers.GetMorganGenerator(RADIUS, atomInvariantsGenerator=features, **options),
        makers.GetAtomPairGenerator(**options),
    ]


def _parent_maker() -> Callable[[Any], Any]:
    """Returns a function that reduces a molecule to its uncharged parent.

    It takes the steps of RDKit's `ChargeParent`, which is five times as slow because it sets them
    up again for each molecule.
    """
    from rdkit import Chem
    from rdkit.Chem.MolStandardize import rdMolStandardize as steps

    metals, groups, charges = steps.MetalDisconnector(), steps.Normalizer(), steps.Uncharger()
    salts, largest = steps.FragmentRemover(), steps.LargestFragmentChooser(preferOrganic=True)

    def parent(molecule: Any) -> Any:
        molecule = groups.normalize(metals.Disconnect(molecule))
        if len(Chem.GetMolFrags(molecule)) > 1:
            # The largest fragment can be the counter-ion, so known salts are removed first.
            molecule = largest.choose(salts.remove(molecule))
        Chem.SanitizeMol(molecule := charges.uncharge(molecule))
        Chem.AssignStereochemistry(molecule, cleanIt=True, force=True)
        return molecule

    return parent
