"""Stop anywhere, resume, and see the samples of the unbroken run: with torchdata, datasets, webdataset and litdata."""

import lightning as L
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from harness import Rank, run
from harness.data import Numbers, values
from harness.pipelines import LIBRARIES, Pipeline, hf_stream, noisy_collate, torchdata
from harness.resuming import Loop, Run
from harness.training import hardware, line_up, make_strategy
from lightning_collguard import ExactResume, ResumableLoader, fast_forward

pytestmark = pytest.mark.filterwarnings("ignore")


def train(api, loader, folder=None, *, epochs=2, limit=None, fabric=None, **options):
    """Run either kind of loop. With a ``folder``, save after every batch and epoch."""
    if api == "fabric":
        return Loop(
            loader, folder or ".", ("batch", "epoch") if folder else (), epochs=epochs, fabric=fabric, **options
        )
    if fabric is not None:
        options.update(strategy=make_strategy("trainer"), use_distributed_sampler=True, **hardware())
    hooks = ("batch_end", "epoch_end") if folder else ()
    return Run(loader, folder, hooks, max_epochs=epochs, limit_train_batches=limit, limit_val_batches=0, **options)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.sampled
def test_stop_anywhere_and_resume(library, tmp_path_factory, capfd, request):
    Pipeline(library).require()

    @settings(max_examples=12 if request.config.option.all_cases else 3)
    @given(
        api=st.sampled_from(["trainer", "fabric"]),
        workers=st.sampled_from([2, 0, 1]),
        persistent=st.sampled_from([True, False]),
        augment=st.booleans(),
        limit=st.sampled_from([None, None, 3]),
        data=st.data(),
    )
    def check(api, workers, persistent, augment, limit, data):
        pipeline = Pipeline(library, workers, persistent, augment)
        options = {"seed_batches": augment, "limit": limit}
        whole = train(api, pipeline, tmp_path_factory.mktemp("run"), **options)
        saved = {path.stem: (path, at) for path, at in whole.saved.items()}
        # The first example takes the first of each list, so that is a place in the second epoch.
        names = list(saved)[len(saved) * 2 // 3 :] + list(saved)[: len(saved) * 2 // 3]
        path, at = saved[data.draw(st.sampled_from(names), label="checkpoint")]
        train(api, pipeline, checkpoint=path, **options).continues(whole, at)
        assert "warning" not in capfd.readouterr().err

    check()


def launched():
    line_up()
    fabric = L.Fabric(strategy=make_strategy("fabric"), **hardware())
    fabric.launch()
    return fabric


def resumes_on_ranks(api, pipeline, every):
    options = {"fabric": launched(), "seed_batches": pipeline.augment}
    whole = train(api, pipeline, ".", **options)
    for path, at in list(whole.saved.items())[1::every]:
        train(api, pipeline, checkpoint=path, **options).continues(whole, at)
    Rank({}, {}).publish([record[-1] for record in whole.seen if record[0] == 1])


@pytest.mark.parametrize(
    ("api", "pipeline"),
    [
        ("trainer", Pipeline("torchdata shuffled")),
        ("fabric", Pipeline("torchdata shuffled", 1, True, True)),
        ("trainer", Pipeline("torchdata shuffled", 2, True)),
        ("trainer", Pipeline("datasets shuffled", 2, True)),
        ("fabric", Pipeline("datasets shuffled, torchdata", 1)),
        ("trainer", Pipeline("datasets by example", 1, True)),
        ("fabric", Pipeline("datasets in order, torchdata", 2, True, True)),
        ("trainer", Pipeline("webdataset detshuffle", 2, True)),
        ("fabric", Pipeline("webdataset WebLoader", 2, True, True)),
        ("trainer", Pipeline("litdata", 2, True, True)),
    ],
    ids=str,
)
@pytest.mark.sampled
def test_each_of_two_ranks_resumes_its_share(api, pipeline):
    pipeline.require()()
    job = run(resumes_on_ranks, api=api, pipeline=pipeline, every=3, deadline=250).finished(quiet=True)
    assert job.result(0) != job.result(1)


def resume_after(batches, make, **options):
    """Return the rest of an epoch without a resume and with one, and the loader that resumed."""
    L.seed_everything(3, verbose=False)
    first = ResumableLoader(make(), **options)
    iterator = iter(first)
    for _ in range(batches):
        next(iterator)
    saved = first.state_dict()
    rest = list(map(values, iterator))
    L.seed_everything(4, verbose=False)  # the checkpoint's seed counts
    second = ResumableLoader(make(), **options)
    second.load_state_dict(saved)
    return rest, list(map(values, second)), second.loader


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("loader", [DataLoader, torchdata])
@pytest.mark.sampled
def test_a_stream_with_exact_state_makes_only_its_last_batch_again(loader, workers):
    def count(row):
        made[((info := torch.utils.data.get_worker_info()) and info.id) or 0] += 1
        return row

    def make():
        made.zero_()
        return loader(hf_stream().map(count), 2, num_workers=workers)

    Pipeline("datasets torchdata").require()
    made = torch.zeros(2, dtype=torch.int64).share_memory_()
    rest, resumed, _ = resume_after(11, make)
    assert resumed == rest and made.sum() == sum(map(len, rest)) + 2


def test_a_stream_whose_workers_augment_is_skipped_from_its_start(capfd):
    rest, resumed, _ = resume_after(5, Pipeline("datasets in order", 2, augment=True).require())
    assert resumed == rest and "warning" not in capfd.readouterr().err


def test_a_collator_that_draws_in_workers_is_reported(capfd):
    def make():
        return DataLoader(hf_stream(), 2, num_workers=1, collate_fn=lambda rows: collate(rows))

    def collate(rows):
        return noisy_collate([torch.tensor(row["x"]) for row in rows])

    Pipeline("datasets").require()
    rest, resumed, _ = resume_after(5, make)
    assert resumed != rest and capfd.readouterr().err.count("seed_batches=True") == 1


def reads_litdata(api, workers, checkpoint=None, how="resume"):
    fabric = launched()
    pipeline = Pipeline("litdata", workers)
    if how == "fast_forward":
        loader = pipeline()
        loader.load_state_dict(
            torch.load(checkpoint, weights_only=False)["loops"]["fit_loop"]["state_dict"]["combined_loader"][0]
        )
        Rank({}, {}).publish([(0, values(batch)) for batch in fast_forward(loader, 1)])
        return
    whole = train(api, pipeline, ".", checkpoint=checkpoint, fabric=fabric)
    if checkpoint:  # what is saved after such a resume is exact again
        path, at = next(iter(whole.saved.items()))
        train(api, pipeline, checkpoint=path, fabric=fabric).continues(whole, at)
    Rank({}, {}).publish([(record[0], record[-1]) for record in whole.seen])


@pytest.mark.parametrize(
    ("api", "workers", "how", "epoch", "done"),
    [
        ("trainer", 0, "resume", 0, 1),
        ("trainer", 0, "fast_forward", 0, 1),
        ("trainer", 0, "resume", 1, 1),
        ("trainer", 1, "resume", 0, 2),
        ("fabric", 0, "resume", 1, 1),
        ("fabric", 1, "resume", 1, 2),
    ],
)
@pytest.mark.sampled
def test_litdata_goes_on_with_fewer_ranks_and_sees_each_sample_once(api, workers, how, epoch, done):
    Pipeline("litdata").require()()
    first = run(reads_litdata, api=api, workers=workers, deadline=200).finished(quiet=True)
    checkpoint = next(first.folder.glob(f"*-batch*-{3 * epoch + done}.ckpt"))
    second = run(reads_litdata, world=1, api=api, workers=workers, checkpoint=checkpoint, how=how, deadline=200)
    results = [first.result(0), first.result(1), second.finished().result()]
    *before, after = [[batch for number, batch in result if number == epoch] for result in results]
    batches = [*before[0][:done], *before[1][:done], *after]
    assert sorted(sample for batch in batches for sample in batch) == list(range(48)), f"{batches} {second.gist}"


# seed_batches


def augmented(workers=0, **settings):
    return DataLoader(Numbers(noise=True), 4, num_workers=workers, **settings)


def epochs_of(loader, seed=3):
    L.seed_everything(seed, verbose=False)
    loader = ResumableLoader(loader, seed_batches=True)
    return [[value for batch in loader for value in values(batch)] for _ in range(2)]


def test_seeds_depend_on_the_run_the_epoch_and_the_batch_and_not_on_the_workers():
    first, second = epochs_of(augmented())
    assert len({value % 1 for value in first + second}) == 44
    assert epochs_of(augmented(2)) == [first, second]
    assert epochs_of(augmented(), seed=4)[0] != first


def test_seeds_follow_the_samplers_rank():
    def noise_of(rank):
        sampler = torch.utils.data.DistributedSampler(range(22), 2, rank, shuffle=False)
        return [round(value % 1, 3) for value in epochs_of(augmented(sampler=sampler))[0]]

    assert noise_of(0) != noise_of(1)


def test_seeding_leaves_the_trainings_generators_alone():
    def draw_after(loader):
        epochs_of(loader)
        return torch.rand(()).item()

    assert draw_after(augmented()) == draw_after(DataLoader(Numbers(), 4))


@pytest.mark.parametrize("workers", [0, 2])
def test_seeded_augmentation_loads_no_skipped_sample(workers):
    class Counted(Numbers):
        def __getitem__(self, index):
            loads[index] += 1
            return super().__getitem__(index)

    def make():
        loads.zero_()
        return DataLoader(Counted(noise=True), 4, num_workers=workers)

    loads = torch.zeros(22).share_memory_()
    rest, resumed, _ = resume_after(3, make, seed_batches=True)
    assert resumed == rest and loads.tolist() == [0] * 12 + [1] * 10


def test_a_resume_that_drops_the_option_is_told(tmp_path, capfd):
    path = next(iter(train("trainer", augmented, tmp_path, epochs=1, seed_batches=True).saved))
    train("trainer", augmented, checkpoint=path, epochs=1)
    assert "saved with seed_batches=True" in capfd.readouterr().err


@pytest.mark.parametrize("make", [ExactResume, lambda **options: ResumableLoader([1], **options)])
def test_the_option_must_be_a_bool(make):
    with pytest.raises(TypeError, match="seed_batches must be True or False, got 1"):
        make(seed_batches=1)
