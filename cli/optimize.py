"""The `rollcast optimize` command: shrinks a user's program with a run of `environment=llvm`."""

from argparse import Namespace
from contextlib import closing
from pathlib import Path

from rollcast.envserver.envs.llvm.ordering import PipelineOrdering
from rollcast.envserver.envs.llvm.programs import SUFFIXES, output_of
from rollcast.envserver.envs.llvm.shrinking import as_script, shrink
from rollcast.envserver.local.factory import describe
from rollcast.experiments.config.files import expand_files
from rollcast.experiments.config.overrides import escaped, parse
from rollcast.experiments.config.resolve import for_test
from rollcast.experiments.evaluation.loading import load_policy
from rollcast.experiments.run_folder import RunFolder
from rollcast.proto.text import printable
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import write_atomically


def run(arguments: Namespace) -> int:
    file = Path(arguments.file).expanduser()
    out = Path(arguments.out).expanduser()
    if not file.is_file() or file.suffix.lower() not in SUFFIXES:
        raise RollcastError(f"There is no .c, .ll or .bc file at {file}. Give one after the run.")
    if out.suffix.lower() not in (".ll", ".bc") or out.is_dir() or not out.parent.is_dir():
        raise RollcastError(f"Cannot write {out}. Name a .ll or .bc file in a folder that exists.")
    script = out.with_name(f"{out.name}.sh")
    if any(path.exists() and path.samefile(file) for path in (out, script)):
        raise RollcastError(f"That would write over {file}. Give --out another name.")
    folder = RunFolder.find_one(arguments.run)
    settings = expand_files(parse(arguments.overrides))
    settings["environment.kwargs.folder"] = escaped(str(file.absolute()))
    environment = for_test(folder, settings).environment
    if environment.id != "Llvm-v1" or environment.wrappers:
        raise RollcastError(
            f"This needs a run on Llvm-v1 with no wrappers, and {folder.path} is on "
            f"{environment.id or 'a server'}. Make one with `rollcast train environment=llvm`."
        )
    describe(environment.recipe)  # which explains any bad argument or program
    with closing(PipelineOrdering(**environment.kwargs)) as env:
        policy = load_policy(folder.path, settings, checkpoint=arguments.checkpoint)
        smallest, info = shrink(env, f"folder/{file.name}", policy, arguments.search)
    text = output_of("opt", "-S", stdin=smallest.bitcode)  # which verifies the module too
    write_atomically(out, text if out.suffix.lower() == ".ll" else smallest.bitcode)
    write_atomically(script, as_script(smallest.actions).encode())
    print(
        f"Instructions: {info['instruction_count_init']:,} at first, "
        f"{smallest.instructions:,} now, {info['instruction_count_oz']:,} after opt -Oz"
    )
    if b" optnone " in text:
        print("No pass changes an optnone function, which clang -O0 makes. Give the .c file.")
    print(printable(f"Wrote {out}, and its {len(smallest.actions)} steps in {script}"))
    return 0
