"""Batches from PyTorch's and Grain's loaders."""

import chex
import grain
import pytest
from helpers import KEY, build, make_episodes, take

import metadeconf as md

BATCHES = [make_episodes(tasks=2, seed=seed) for seed in range(3)]
LEARNER, _ = build(BATCHES[0])
FORMS = {
    "episodes": lambda task: task,
    "pairs": lambda task: tuple(rows[:2] for rows in task),
    "four arrays": lambda task: (*task.support[:2], *task.query[:2]),
    "dicts": lambda task: {
        name: {"x": rows.x, "y": rows.y} for name, rows in task._asdict().items()
    },
}


def trained(batches, steps=5, **options):
    return md.train(LEARNER, batches, key=KEY, steps=steps, **options)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_each_form_of_a_batch_trains_alike(form):
    chex.assert_trees_all_equal(trained(list(map(form, BATCHES))), trained(BATCHES))


def test_another_form_is_refused():
    for batch in (BATCHES[0].support[:2], {"x": 0}, BATCHES[0].support[:3]):
        with pytest.raises(md.InputError, match=r"A batch.*give md\.Episodes"):
            trained([batch])


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_data_loader_needs_no_collate_function(form):
    data = pytest.importorskip("torch.utils.data")
    tasks = [form(take(batch, place)) for batch in BATCHES for place in range(2)]
    chex.assert_trees_all_equal(trained(data.DataLoader(tasks, 2)), trained(BATCHES))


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
