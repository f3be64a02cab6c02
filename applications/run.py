"""Runs real applications on onnxruntime and under `burnish exec --no-fallback`, and compares what they give.

`python applications/run.py [NAME ...]` prints the table of docs/applications.md, and fails if a row does.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
from programs import ILL_CONDITIONED, PROGRAMS

HERE = Path(__file__).absolute().parent
TOLERANCE = 1e-3  # of an array's largest value
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


class Failure(Exception):
    pass


def difference(got, want):
    """The largest relative difference among the floats of two nested results. All else must be equal."""
    if isinstance(want, dict) and isinstance(got, dict) and got.keys() == want.keys():
        return difference([got[key] for key in want], list(want.values()))
    if isinstance(want, list | tuple) and isinstance(got, list | tuple) and len(got) == len(want):
        return max(map(difference, got, want), default=0.0)
    if type(got) is not type(want) or isinstance(want, dict | list | tuple):
        raise Failure(f"got {got!r:.200}, not {want!r:.200}")
    got, want = np.asarray(got), np.asarray(want)
    if (got.dtype.kind, got.shape) != (want.dtype.kind, want.shape):
        raise Failure(f"got {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}")
    if np.array_equal(got, want):
        return 0.0
    if want.dtype.kind != "f":
        raise Failure(f"got {got.tolist()!r:.200}, not {want.tolist()!r:.200}")
    # Values under 1 count as 1, or a lone probability near 0 would magnify its rounding.
    return float(np.nan_to_num(np.abs(got - want).max() / max(np.abs(want).max(), 1), nan=np.inf))


def observe(name, folder, *prefix):
    command = [sys.executable, *prefix, HERE / "observe.py", name, "observed.pickle"]
    variables = os.environ | NO_TELEMETRY | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        output = done.stdout.decode(errors="replace").strip()
        print(output, file=sys.stderr)
        raise Failure(f"status {done.returncode}: {output.rpartition(os.linesep)[2]}")
    return pickle.loads((folder / "observed.pickle").read_bytes())


def compare(name, folder):
    """Return the table's cells for one application."""
    want, wanted_outputs, _, sessions = observe(name, folder)
    got, outputs, engines, native_sessions = observe(name, folder, "-m", "burnish", "exec", "--no-fallback")
    if engines != {"burnish"} or native_sessions or not sessions:
        raise Failure(f"it ran on {engines or 'nothing'}, and made {native_sessions} sessions of onnxruntime's")
    in_result, in_outputs = difference(got, want), difference(outputs, wanted_outputs)
    verdict = "same" if max(in_result, 0 if name in ILL_CONDITIONED else in_outputs) <= TOLERANCE else "DIFFERS"
    return [verdict, sessions, len(outputs), f"{in_result:.0e}" if in_result else 0, f"{in_outputs:.0e}"]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(PROGRAMS)))
def main(names):
    """Compare the named applications, or all."""
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, HERE / "materials.py"], cwd=folder, env=os.environ | NO_TELEMETRY, check=True)
        print("| Application | Result | Sessions | Runs | Difference in the result | In the models' outputs |")
        print("|---|---|---|---|---|---|")
        for name in names or PROGRAMS:
            try:
                cells = compare(name, Path(folder))
            except Failure as failure:
                cells = [f"FAILS: {failure}", "", "", "", ""]
            verdicts.append(cells[0])
            print("|", " | ".join(map(str, [name, *cells])), "|", flush=True)
    sys.exit(any(verdict != "same" for verdict in verdicts))


if __name__ == "__main__":
    main()
