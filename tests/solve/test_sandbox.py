"""Trials run in real processes, forked from a parent that has run no tensor code."""

import ctypes
import http.server
import json
import multiprocessing.connection
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from textwrap import dedent
from types import SimpleNamespace

import pytest
from processes import forked_python

PARENT = """
import functools, json, sys
from lightning_inplace.solve.sandbox import backstop, process

def work(script):
    try:
        script.run()
    except SystemExit:
        pass
    return vars(sys.modules["__main__"]).get("result")

if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    process._START_METHOD = options["method"] or process._START_METHOD
    if not options["landlock"]:
        backstop.landlock = lambda writable: False
    script = process.Script(options["target"], (), not options["target"].endswith(".py"))
    sources = {path: text.encode() for path, text in options["sources"].items()}
    try:
        result = process.run_contained(functools.partial(work, script), sources, options["timeout"])
        print(json.dumps({"result": result}))
    except process.Stopped as stopped:
        print(json.dumps({"stopped": type(stopped).__name__, "message": str(stopped), "output": stopped.output}))
"""
IMPORTS = """\
import glob, io, os, random, shutil, sqlite3, subprocess, sys, tempfile, time, numpy, torch
from pathlib import Path
from lightning_inplace.solve.sandbox.process import finish, output_tail
"""
DEFAULTS = {"target": "train.py", "sources": {}, "timeout": 200, "method": None, "landlock": True}
HAS_LANDLOCK = sys.platform == "linux" and ctypes.CDLL(None).syscall(444, None, 0, 1) >= 3
with_and_without_landlock = pytest.mark.parametrize("landlock", [True, False])


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "parent.py").write_text(PARENT)
    (tmp_path / "project/logs/old").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    for name in ("logs/a.txt", "logs/old/b.txt", "last.pt", "losses.csv"):
        Path(name).write_text("precious")
    Path("link").symlink_to("logs")


def snapshot():
    def state(path):
        status = path.lstat()
        return status.st_mode, status.st_mtime_ns, path.read_bytes() if path.is_file() else None

    return {path: state(path) for path in [Path(), *Path().rglob("*")]}


def trial(code, **options):
    """Also checks that the trial has changed nothing in the project."""
    Path("train.py").write_text(IMPORTS + dedent(code))
    before = snapshot()
    parent = forked_python("../parent.py", json.dumps(DEFAULTS | options))
    assert parent.returncode == 0, parent.stderr
    assert snapshot() == before
    return SimpleNamespace(**{"stopped": None} | json.loads(parent.stdout))


def result_of(code, **options):
    outcome = trial(code, **options)
    assert outcome.stopped is None, f"{outcome.message}\n{outcome.output}"
    return outcome.result


def is_gone(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return not state or state.startswith("Z")


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def test_finish_ends_the_trial_from_a_thread_with_no_cleanup():
    code = """
        import threading
        print("10%\\r100%")
        os.write(2, b"from C\\n")
        try:
            threading.Thread(target=lambda: finish([sys.stdin.read(), output_tail()])).start()
            time.sleep(60)
        finally:
            finish("finally")
    """
    assert result_of(code) == ["", "100%\nfrom C"]


@pytest.mark.parametrize(
    ("code", "kind", "words"),
    [
        ("time.sleep(60)", "TimedOut", "after 1 seconds"),
        ("os._exit(3)", "Crashed", "exit status 3"),
        ("os.kill(os.getpid(), 9)", "Crashed", "signal 9"),
        ("os.fork() and os._exit(4); time.sleep(60)", "Crashed", "exit status 4"),
        ("1 / 0", "Crashed", "ZeroDivisionError"),
        ("result = lambda: 0", "Crashed", "could not be pickled"),
    ],
)
def test_a_trial_with_no_result_says_why(code, kind, words):
    outcome = trial(f"print('epoch 1'); {code}", timeout=1 if kind == "TimedOut" else 30)
    assert (outcome.stopped, outcome.output) == (kind, "epoch 1")
    assert words in outcome.message


def test_a_worker_delivers_no_result_and_ends_with_the_trial():
    code = """
        if not os.fork():
            finish("worker")
        os.wait()
        result = [subprocess.Popen(["sleep", "60"], start_new_session=True).pid, tempfile.mkdtemp()]
    """
    pid, folder = result_of(code)
    assert eventually(lambda: is_gone(pid))
    assert not Path(folder).parents[1].exists()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_nothing_outlives_the_parent(name):
    # A shell or a CI runner may have left a signal ignored.
    prelude = (
        "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\nsignal.signal(1, signal.SIG_DFL)"
    )
    Path("../parent.py").write_text(prelude + PARENT)
    with closing(multiprocessing.connection.Listener(("127.0.0.1", 0))) as listener:
        code = f"""
            from multiprocessing.connection import Client
            worker = subprocess.Popen(["sleep", "100"])
            time.sleep(0.1)
            Client({listener.address}).send([os.getppid(), os.getpid(), worker.pid, tempfile.mkdtemp()])
            time.sleep(100)
        """
        Path("train.py").write_text(IMPORTS + dedent(code))
        running = threading.Thread(target=forked_python, args=("../parent.py", json.dumps(DEFAULTS)))
        running.start()
        parent, child, worker, folder = listener.accept().recv()
    os.kill(parent, getattr(signal, name))
    assert eventually(lambda: is_gone(child) and is_gone(worker) and not Path(folder).parents[1].exists())
    running.join()


@pytest.mark.parametrize("target", ["train.py", "train"])
def test_every_reader_sees_the_edited_source(target):
    Path("logs/helper.py").write_text("def f(): return 1\n")
    Path("helper.py").symlink_to("logs/helper.py")
    subprocess.run([sys.executable, "-m", "compileall", "--invalidation-mode=unchecked-hash", "helper.py"], check=True)
    edited = """
        import helper, inspect, linecache, tokenize
        texts = [inspect.getsource(helper.f), linecache.getline(helper.__file__, 1), tokenize.open("helper.py").read()]
        texts += [open("link/helper.py").read(), Path("logs/old/../helper.py").read_bytes().decode()]
        result = [helper.f(), os.path.relpath(helper.f.__code__.co_filename), *set(texts)]
    """
    sources = {
        os.path.realpath("helper.py"): "def f(): return 2\n",
        os.path.realpath("train.py"): IMPORTS + dedent(edited),
    }
    assert result_of("result = 'unedited'", sources=sources, target=target) == [2, "helper.py", "def f(): return 2\n"]


def test_an_edit_to_code_in_a_cache_stays_in_the_trial(monkeypatch):
    monkeypatch.setenv("TORCH_HOME", os.path.abspath("torch_home"))
    os.renames("last.pt", "torch_home/hub/model.py")
    sources = {os.path.realpath("torch_home/hub/model.py"): "edited"}
    assert result_of("result = open('torch_home/hub/model.py').read()", sources=sources) == "edited"


FILE_OPERATIONS = """
    import bz2, gzip, logging, tarfile, zipfile
    result = []
    def tree():
        walk = sorted((top, sorted(folders), sorted(files)) for top, folders, files in os.walk("."))
        texts = {path: open(path).read() for path in glob.glob("**/*.[tc][xs][tv]", recursive=True)}
        return [walk, texts, sorted(map(str, Path().rglob("*.txt"))), sorted(map(os.fsdecode, os.listdir(b".")))]
    for line in '''
        print("more", file=open("losses.csv", "a"), flush=True)
        open("logs/a.txt", "x")
        open("missing/a.txt", "w")
        open("logs", "w")
        open("missing.txt", "r+")
        result.append(open("link/a.txt", "r+").name)
        os.truncate("link/a.txt", 3)
        os.mkdir("logs")
        os.rmdir("logs")
        os.remove("missing")
        result.append([os.access("", os.F_OK), tempfile.gettempdir()])
        os.chmod("last.pt", 0o600) or result.append(os.stat("last.pt").st_mode)
        os.utime("last.pt", (1, 2)) or result.append(os.path.getmtime("last.pt"))
        shutil.copytree("logs", "copy/of/logs")
        os.rename("copy", "logs")
        os.rename("logs", "moved")
        os.makedirs("logs/old")
        Path("link/old/c.txt").write_text("through a link")
        os.symlink("moved/old", "latest") or result.append(os.path.relpath(os.path.realpath("latest/../a.txt")))
        os.link("losses.csv", "hard.csv") or os.write(os.open("hard.csv", os.O_WRONLY), b"P")
        os.replace("hard.csv", "moved/a.txt")
        os.mkdir("new") or os.chdir("new") or Path("here.txt").write_text(open("../losses.csv").read())
        result.append(os.path.basename(os.getcwd())) or result.append(sorted(os.listdir(".."))) or os.chdir("..")
        os.unlink("b.txt", dir_fd=os.open("moved/old", os.O_RDONLY))
        io.FileIO("losses.csv", "w").write(b"raw")
        result.append(isinstance(open("last.pt", "rb").raw, io.FileIO))
        logging.FileHandler("losses.csv").emit(logging.makeLogRecord({"msg": "logged"}))
        numpy.savetxt("losses.csv", [1, 2]) or result.append(numpy.loadtxt("losses.csv").tolist())
        tempfile.NamedTemporaryFile(dir=".").close() or tempfile.TemporaryDirectory(dir="moved").cleanup()
        bz2.open("last.pt", "w").close() or gzip.open("last.pt", "w").close()
        zipfile.ZipFile("last.pt", "w").close()
        shutil.unpack_archive(shutil.make_archive("archive", "tar", "copy"), "unpacked")
        shutil.move("unpacked", "new")
        shutil.rmtree("link")
        shutil.rmtree("moved") or os.remove("link") or Path("last.pt").unlink()
        os.system("mkdir -p made/deep && cp -r copy made; touch made/t.txt")
        os.system("rm no; mv losses.csv made/deep")
        result.append(subprocess.run(["rm", "made"], stderr=subprocess.DEVNULL).returncode)
        subprocess.run("rm -rf lo* deep/*.csv", shell=True, check=True, cwd="made") and os.system("rm -r logs")
    '''.strip().splitlines():
        try:
            exec(line.strip())
        except OSError as error:
            result.append([type(error).__name__, error.errno])
        result.append([line, tree()])
"""


@with_and_without_landlock
def test_file_operations_act_as_they_do_outside_a_trial(landlock):
    inside = result_of(FILE_OPERATIONS, landlock=landlock)
    with open("train.py", "a") as file:
        file.write("import json; print(json.dumps(result))")
    outside = forked_python("train.py")
    assert outside.returncode == 0, outside.stderr
    for got, expected in zip(inside, json.loads(outside.stdout), strict=True):
        assert got == expected


@with_and_without_landlock
def test_native_writers_are_read_back(landlock):
    Path("data.bin").write_bytes(bytes(16))
    code = """
        import safetensors.torch
        from PIL import Image
        from torch.utils.tensorboard import SummaryWriter
        one = torch.ones(1)
        torch.save(one, "last.pt")
        result = [torch.load("last.pt").item(), torch.load(Path("last.pt"), mmap=True).item()]
        torch.jit.save(torch.jit.trace(torch.nn.ReLU(), one), "last.pt")
        result.append(torch.jit.load("last.pt")(one).item())
        safetensors.torch.save_file({"one": one}, "last.pt")
        result.append(safetensors.torch.load_file("last.pt")["one"].item())
        numpy.save("logs/one", 1), numpy.savez("logs/one", x=1), numpy.ones(1).tofile("last.pt")
        result += [numpy.load("logs/one.npy").item(), numpy.load("logs/one.npz")["x"].item()]
        result += numpy.fromfile("last.pt").tolist()
        torch.from_file("data.bin", shared=True, size=4)[1] = 1
        numpy.memmap("data.bin", "float32")[0] = 1
        result += torch.from_file("data.bin", size=2).tolist()
        Image.new("L", (1, 1), 1).save("logs/one.png")
        result.append(Image.open("logs/one.png").getpixel((0, 0)))
        SummaryWriter("logs").close()
        result.append(len(glob.glob("logs/events*")))
    """
    assert result_of(code, landlock=landlock) == [1] * 11


@pytest.mark.parametrize("name", ["runs.db", "file:runs.db?mode=rw"])
def test_a_database_is_copied_with_its_log(name):
    with closing(sqlite3.connect("runs.db")) as database:
        database.executescript("pragma journal_mode=wal; create table runs (id); insert into runs values (1)")
        code = f"""
            sqlite3.connect({name!r}, uri=True).executescript("insert into runs values (2)")
            result = sqlite3.connect(database=Path("runs.db")).execute("select * from runs").fetchall()
        """
        assert result_of(code, landlock=False) == [[1], [2]]


def test_a_native_writer_reports_a_missing_folder_itself():
    assert "RuntimeError" in trial("torch.save(0, 'missing/last.pt')").message


def test_a_file_that_is_emptied_is_not_copied():
    code = """
        shutil.copy2 = None
        open("losses.csv", "w"), torch.save(0, "last.pt"), shutil.rmtree("logs")
        result = os.path.getsize("losses.csv")
    """
    assert result_of(code) == 0


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(each, marks=pytest.mark.slow) for each in ("spawn", "forkserver"))]
)
def test_workers_share_the_files_and_the_edits(method):
    code = """
        class Data(torch.utils.data.Dataset):
            def __getitem__(self, index):
                os.remove("last.pt"), Path("losses.csv").write_text("EDIT " + Path("new.txt").read_text())
                return numpy.random.default_rng().random()
        if __name__ == "__main__":
            torch.multiprocessing.set_start_method(METHOD)
            Path("new.txt").write_text("new")
            [drawn] = torch.utils.data.DataLoader(Data(), sampler=[0], num_workers=1)
            result = [os.path.exists("last.pt"), Path("losses.csv").read_text(), drawn.item()]
    """.replace("METHOD", repr(method))
    sources = {os.path.realpath("train.py"): IMPORTS + dedent(code).replace("EDIT", "edited")}
    first, second = (result_of(code, sources=sources, landlock=landlock) for landlock in (True, False))
    assert first[:2] == [False, "edited new"]
    assert first == second


@pytest.mark.slow
def test_a_spawned_trial_is_repeatable_and_contained():
    code = "shutil.rmtree('logs'); result = [os.path.exists('logs'), hash('text'), random.random()]"
    first, second = (result_of(code, method="spawn") for _ in range(2))
    assert first == second
    assert first[0] is False


def test_a_function_from_before_the_sandbox_cannot_write():
    code = """
        result = []
        for attempt in (lambda: open.__wrapped__("last.pt", "w"), lambda: os.remove.__wrapped__("last.pt")):
            try:
                attempt()
            except PermissionError:
                result.append("denied")
    """
    assert result_of(code, landlock=False) == ["denied", "denied"]


@pytest.mark.skipif(not HAS_LANDLOCK, reason="needs Landlock")
def test_the_kernel_stops_unknown_native_code():
    assert result_of("import ctypes; result = ctypes.CDLL(None).unlink(b'last.pt')") == -1


@pytest.mark.parametrize(
    "call",
    [
        "os.system('echo 1 > last.pt')",
        "os.system('ls | xargs rm -r')",
        "os.popen('echo $(rm last.pt)').read()",
        "subprocess.run(['find', '.', '-delete'])",
        "os.spawnlp(os.P_WAIT, 'git', 'git', 'clean', '-fd')",
    ],
)
def test_a_command_that_may_write_ends_the_trial(call):
    outcome = trial(f"try: {call}\nexcept BaseException: pass", landlock=False)
    assert outcome.stopped == "Stopped"
    assert "train.py:4" in outcome.message


def test_commands_that_only_read_run():
    code = """
        import ctypes.util, platform
        platform.processor(), ctypes.util.find_library("c"), os.system("git rev-parse HEAD 2>/dev/null")
        result = [subprocess.check_output(["uname"], text=True).strip(), os.popen("cat last.pt | tr p P").read()]
    """
    assert result_of(code, landlock=False) == [os.uname().sysname, "Precious"]


def test_unseeded_draws_repeat_and_seeds_are_respected():
    code = """
        def draws():
            made = [random.Random(), numpy.random.default_rng(), numpy.random.RandomState()]
            return [each.random() for each in (random, numpy.random, *made)] + [torch.rand(1).item()]
        result = draws()
        random.seed(), numpy.random.seed(None), torch.seed()
        result += draws()
        torch.backends.cudnn.benchmark = True
        torch.use_deterministic_algorithms(False)
        assert not torch.backends.cudnn.benchmark and torch.is_deterministic_algorithms_warn_only_enabled()
        random.seed(7)
        result.append(random.random())
    """
    first = result_of(code)
    assert first == result_of(code)
    assert len(set(first)) == len(first)
    assert first[-1] == 0.32383276483316237


LIGHTNING = """
        import lightning
        from lightning.pytorch.demos.boring_classes import BoringModel
        def fit(**options):
            trainer = lightning.Trainer(max_epochs=1, limit_train_batches=2, limit_val_batches=0, **options)
            trainer.fit(BoringModel())
            return trainer
"""


@pytest.mark.parametrize(
    "code",
    [
        "torch.distributed.init_process_group('gloo', store=torch.distributed.HashStore(), rank=0, world_size=2)",
        "torch.multiprocessing.spawn(print, nprocs=2)",
        "net = torch.nn.DataParallel(torch.nn.ReLU()); net.device_ids = [0, 1]; net(torch.ones(2))",
        *(
            pytest.param(f"{LIGHTNING}        {call}", marks=pytest.mark.slow, id=call)
            for call in (
                "fit(accelerator='cpu', devices=2, strategy='ddp')",
                "fit(accelerator='cpu', devices=2, strategy='ddp_spawn')",
                "lightning.Fabric(accelerator='cpu', devices=2).launch()",
            )
        ),
    ],
)
def test_several_devices_end_the_trial(code):
    outcome = trial(code)
    assert outcome.stopped == "SeveralDevices"
    assert "one device" in outcome.message


def test_one_spawned_process_runs_in_the_trial():
    assert result_of("torch.multiprocessing.spawn(lambda *given: finish(given), args=(5,))") == [0, 5]


@pytest.fixture
def server():
    """A stand-in for a tracking server, which notes each request."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def parse_request(self):
            requests.append(self.raw_requestline)
            return False

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{running.server_port}", requests=requests)
        running.shutdown()


@pytest.mark.slow
def test_trackers_reach_no_server(server, monkeypatch):
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
    code = f"""{LIGHTNING}
        import mlflow, wandb
        from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
        os.environ["WANDB_MODE"] = "online"
        wandb.login(key="0" * 40, verify=True)
        with wandb.init(mode="online", config={{"rate": 2}}, settings=wandb.Settings(mode="online")) as run:
            wandb.log({{"loss": 1}})
            result = [run.disabled, wandb.config.rate]
        mlflow.set_tracking_uri({server.url!r}), mlflow.set_registry_uri({server.url!r}), mlflow.set_experiment("new")
        with mlflow.start_run() as run:
            mlflow.log_metric("loss", 3), mlflow.log_artifact("losses.csv")
        result.append(mlflow.MlflowClient({server.url!r}).get_run(run.info.run_id).data.metrics["loss"])
        loggers = [WandbLogger(mode="online", log_model=True)]
        loggers.append(MLFlowLogger(tracking_uri={server.url!r}, log_model=True))
        result.append(fit(logger=loggers, log_every_n_steps=1).global_step)
    """
    assert result_of(code, landlock=False) == [True, 2, 3, 2]
    assert server.requests == []


@pytest.mark.slow
def test_lightning_under_hydra_reads_back_its_checkpoint():
    code = f"""{LIGHTNING}
        import hydra
        from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
        @hydra.main(config_path=None, version_base=None)
        def main(_):
            trainer = fit(logger=[TensorBoardLogger("logs"), CSVLogger("logs")], log_every_n_steps=1)
            trainer.save_checkpoint("last.pt")
            BoringModel.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
            finish([torch.load("last.pt")["global_step"], os.path.exists(".hydra/config.yaml")])
        sys.argv.append("hydra.job.chdir=true")
        main()
    """
    assert result_of(code) == [2, True]


@pytest.mark.slow
def test_hugging_faces_trainer_rotates_and_reloads_checkpoints(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    code = """
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1))
        arguments = TrainingArguments("logs", max_steps=3, save_steps=1, save_total_limit=1, report_to="tensorboard")
        Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}]).train()
        loaded = GPT2LMHeadModel.from_pretrained("logs/checkpoint-3")
        result = [glob.glob("logs/checkpoint*"), torch.equal(loaded.lm_head.weight, model.lm_head.weight.cpu())]
    """
    assert result_of(code) == [["logs/checkpoint-3"], True]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a compiler")
def test_inductor_compiles():
    assert result_of("result = torch.compile(lambda x: x.relu() * 3)(torch.ones(2)).tolist()") == [3, 3]
