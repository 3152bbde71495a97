"""Batches from PyTorch's and Grain's loaders."""

import json
import sys

import chex
import data_loader
import grain
import pytest
from data_loader import BATCHES, FORMS, trained

import metadeconf as md


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_each_form_of_a_batch_trains_alike(form):
    chex.assert_trees_all_equal(trained(list(map(form, BATCHES))), trained(BATCHES))


def test_another_form_is_refused():
    for batch in (BATCHES[0].support[:2], {"x": 0}, BATCHES[0].support[:3]):
        with pytest.raises(md.InputError, match=r"A batch.*give md\.Episodes"):
            trained([batch])


@pytest.mark.parametrize("form", FORMS)
def test_a_data_loader_needs_no_collate_function(form, monkeypatch):
    loader = data_loader.DataLoader(data_loader.tasks_in(form), 2)
    monkeypatch.setitem(sys.modules, data_loader.COLLATE_MODULE, loader.module)
    chex.assert_trees_all_equal(trained(loader), trained(BATCHES))
    from_pytorch = json.loads(data_loader.RECORDED.read_bytes())[form]
    assert data_loader.described(next(iter(loader))) == from_pytorch


@pytest.mark.parametrize("stop", [2, 3, 4])
def test_a_grain_iterator_resumes_without_reading_earlier_batches(stop, tmp_path):
    read = []

    def dataset():
        places = grain.MapDataset.range(3).map(lambda place: read.append(place) or BATCHES[place])
        return places.to_iter_dataset(grain.ReadOptions(0, 0))

    trained(dataset(), stop, workdir=tmp_path)
    read.clear()
    chex.assert_trees_all_equal(trained(dataset(), workdir=tmp_path), trained(BATCHES))
    assert read == [0, *(step % 3 for step in range(stop, 5))]  # The first gives the shapes.
