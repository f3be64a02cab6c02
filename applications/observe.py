"""Runs one of programs.py, and pickles its result and what each of its sessions did: observe.py NAME OUTPUT."""

import pickle
import sys

import onnxruntime


def refuse_network(event, arguments):
    """The applications get their models from their wheels and from materials.py, and have nothing to report."""
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        raise PermissionError(f"the application tried to use the network: {arguments}")


def record_runs(runs):
    """Append the engine and the outputs of every run to `runs`."""
    session_class = onnxruntime.InferenceSession
    run, run_with_iobinding = session_class.run, session_class.run_with_iobinding

    def recording_run(session, *arguments, **keywords):
        outputs = run(session, *arguments, **keywords)
        runs.append((getattr(session, "engine", "onnxruntime"), pickle.dumps(outputs)))  # The program may change them.
        return outputs

    def recording_run_with_iobinding(session, binding, *arguments):
        run_with_iobinding(session, binding, *arguments)
        runs.append((getattr(session, "engine", "onnxruntime"), pickle.dumps(binding.copy_outputs_to_cpu())))

    session_class.run, session_class.run_with_iobinding = recording_run, recording_run_with_iobinding


def count_native_sessions(made):
    """Count onnxruntime's sessions where its C++ makes them, so that the check does not rest on burnish's own word."""
    native = onnxruntime.capi.onnxruntime_pybind11_state.InferenceSession
    initialize = native.initialize_session

    def counting(*arguments):
        made.append(None)
        return initialize(*arguments)

    native.initialize_session = counting


def main(name, output):
    runs, native_sessions = [], []
    sys.addaudithook(refuse_network)
    record_runs(runs)
    count_native_sessions(native_sessions)
    from programs import PROGRAMS

    result = PROGRAMS[name]()
    with open(output, "wb") as file:
        engines, outputs = {engine for engine, _ in runs}, [pickle.loads(outputs) for _, outputs in runs]
        pickle.dump((result, outputs, engines, len(native_sessions)), file)


if __name__ == "__main__":
    main(*sys.argv[1:])
