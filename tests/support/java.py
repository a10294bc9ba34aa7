"""Runs the Android example on a desktop JVM."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
JSON_JAR = Path("/usr/share/java/json-android.jar")

needs_java = pytest.mark.skipif(
    not (shutil.which("javac") and JSON_JAR.exists()), reason="needs a JDK and Android's org.json"
)


def decided_in_java(bundle, lessons, folder):
    """The action and the probabilities before each lesson, which is a text and actions with commas.

    The graphs and the tokenizer run here, in place of ONNX Runtime's Java binding.
    """
    from espalier.online.bundle.files import open_graph, open_tokenizer

    sources = [path for path in (ROOT / "examples/android").glob("*.java") if path.stem != "OrtGraphs"]
    sources.append(ROOT / "tests/online/Driver.java")
    subprocess.run(["javac", "-cp", JSON_JAR, "-d", folder, *sources], check=True)
    graphs, decided = {path.stem: open_graph(path) for path in bundle.glob("*.onnx")}, []
    tokenizer = open_tokenizer(bundle)
    java = [
        "java",
        "-Dfile.encoding=UTF-8",
        "-cp",
        f"{JSON_JAR}:{folder}",
        "Driver",
        bundle,
        folder / "slots",
    ]
    with subprocess.Popen(java, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for kind, content in map(json.loads, process.stdout):
            if kind == "tokenise":
                answer = tokenizer.encode(content, add_special_tokens=False).ids
            elif kind == "next":
                answer = lessons[len(decided)] if len(decided) < len(lessons) else []
            elif kind == "decided":
                answer = decided.append(content) or []
            else:
                inputs = {
                    name: np.array(one, "i8" if name == "ids" else "f4") for name, one in content.items()
                }
                inputs |= {"hidden": inputs["hidden"].reshape(-1, 32)} if "hidden" in inputs else {}
                answer = [output.ravel().tolist() for output in graphs[kind].run(None, inputs)]
            print(json.dumps(answer), file=process.stdin, flush=True)
    return decided
