import pickle

import chex
import numpy as np
import pytest
from helpers import KEY, benchmark_of, png, results_of, write_files

import metadeconf as md
from experiments import coil100, pose
from experiments.benchmarks.angles import Thumbnail
from experiments.datasets import poses

TURNS = np.array([0.0, 0.25, 0.5, 0.9])


def pose_pair(objects, turns=TURNS):
    """Nested lists, as the generator writes them. An image's brightness tells its object."""
    images = [[np.full((128, 128), number, np.uint8) for _ in turns] for number in objects]
    return [images, [[[0.5, 0.5, turn] for turn in turns] for _ in objects]]


def pose_files(folder, suffix="_ins", **contents):
    pairs = {"train": pose_pair(range(50)), "val": pose_pair(range(50, 65))} | contents
    files = {f"{name}_data{suffix}.pkl": pickle.dumps(pair) for name, pair in pairs.items()}
    return write_files(folder, files)


@pytest.mark.parametrize("suffix", ["_ins", ""])
def test_pose_tasks_keep_to_their_objects_and_carry_the_last_column(tmp_path, suffix):
    folder = pose_files(tmp_path, suffix)
    built = benchmark_of(pose, f"--data_dir={folder}", "--shots=1", "--queries=1")
    drawn = [part.sample(KEY, 400).query for part in (built.train, built.validation, built.test)]
    train, validation, test = (set(np.unique(rows.x[:, 0, 0, 0])) for rows in drawn)
    assert (len(train), len(validation), test) == (42, 8, set(range(50, 65)))
    assert train | validation == set(range(50))
    np.testing.assert_allclose(np.unique(drawn[0].y), [0, 2.5, 5, 9])
    assert built.learner.regularizers[1].label_range == (0, 10)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"images": []}, r"val_data_ins\.pkl is not a pair"),
        (pose_pair([60], 360 * TURNS), "angles in .* run from 0 to 324"),
        ([np.full((1, 4, 128, 128), 0.5), pose_pair([60])[1]], "not 0 to 255"),
        ([pose_pair([60])[0], pose_pair([60, 61])[1]], r"labels in .* expected \[1, 4, 3\]"),
        (pose_pair([3]), "share an object"),
    ],
)
def test_a_bad_pose_file_is_named_with_the_layout(tmp_path, content, message):
    with pytest.raises(md.InputError, match=rf"{message}.*\nExpected: train_data_ins"):
        poses.load_pose(pose_files(tmp_path, val=content))


def test_an_object_in_both_files_is_found_whatever_the_order_of_its_views(tmp_path):
    images, labels = pose_pair(range(50))
    images[3][0] = np.eye(128, dtype=np.uint8)
    folder = pose_files(tmp_path, train=[images, labels], val=[[images[3][::-1]], labels[:1]])
    with pytest.raises(md.InputError, match="share an object"):
        poses.load_pose(folder)


def test_the_documented_pair_of_files_wins_and_other_sizes_get_a_warning(tmp_path, capsys):
    poses.load_pose(pose_files(tmp_path, ""))
    assert not capsys.readouterr().err
    assert len(poses.load_pose(pose_files(tmp_path, val=pose_pair([60]))).splits.test) == 1
    assert "50 / 1 objects" in capsys.readouterr().err


def test_the_encoder_is_not_adapted_and_the_decoder_is(tmp_path):
    built = benchmark_of(pose, f"--data_dir={pose_files(tmp_path)}", "--shots=2", "--filters=4")
    episodes = built.train.sample(KEY, 1)
    state = md.init(built.learner, KEY, episodes)
    support = md.Rows(episodes.support.x[0], episodes.support.y[0])
    layers = {name.split("/")[1] for name in md.adapt(built.learner, state, support, steps=0).fast}
    assert layers == {"decoder", "kernel", "bias"}


@pytest.mark.slow
def test_pose_runs_end_to_end(tmp_path):
    flags = ["--flagfile=experiments/flagfiles/pose_paper.cfg", "--shots=2", "--filters=4"]
    results = results_of(pose, pose_files(tmp_path / "data"), tmp_path / "run", *flags)
    assert (results["metric"], results["test"]["tasks"]) == ("mse", 3)
    assert 0 < results["test"]["mean"] < 100


def test_a_thumbnail_is_the_mean_of_each_cell():
    image = np.arange(16.0).reshape(1, 4, 4, 1)
    features = Thumbnail(2).apply({}, image)
    np.testing.assert_allclose(features / features[0, 0], [np.array([2.5, 4.5, 10.5, 12.5]) / 2.5])
    with pytest.raises(md.InputError, match="divisor of the images' side, 64"):
        benchmark_of(coil100, "--thumbnail=7")
    with pytest.raises(md.InputError, match="add --not_adapted="):
        benchmark_of(coil100, "--thumbnail=8")


def test_coil_in_colour_at_full_size_reads_as_the_grey_copy(tmp_path):
    def load(shape):
        files = {
            f"coil-100/obj{number}__{degrees}.png": png(np.full(shape, number + degrees, np.uint8))
            for number in range(1, 11)
            for degrees in (0, 5, 90)
        }
        return poses.load_coil(write_files(tmp_path / str(len(shape)), files))

    grey, colour = load((64, 64)), load((128, 128, 3))
    np.testing.assert_equal(colour, grey)
    np.testing.assert_allclose(grey.images[:, 0, 0, 0], grey.objects + 36 * grey.angles)


def test_the_real_coil_is_split_by_object(real_data):
    images, angles, objects, splits = poses.load_coil(real_data("coil100"))
    chex.assert_shape(images, (7200, 64, 64, 1))
    np.testing.assert_allclose(angles.reshape(100, 72), np.tile(np.arange(72) / 7.2, (100, 1)))
    assert sorted(np.concatenate(splits)) == list(range(1, 101))
    built = benchmark_of(coil100, f"--data_dir={real_data('coil100')}")
    for sampler, names, count in zip(
        (built.train, built.validation, built.test), splits, (70, 10, 20), strict=True
    ):
        assert set(objects[sampler.members.rows]) == set(names)
        assert len(names) == count
