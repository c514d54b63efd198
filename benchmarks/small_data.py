"""Default runs on small corpora, relative to the PPMd baseline, as one line of JSON each."""

import json
import tempfile
from pathlib import Path

import typer

from benchmarks.adaptation.corpora import write_sample
from benchmarks.harness import measure_training


def main(cases: list[str]) -> None:
    """Train on each of CASES, which are TEXT:KILOBYTES:MINUTES.

    TEXT is as for `benchmarks.adaptation.sweep`, or `sample` for all of the built-in sample.
    """
    for case in cases:
        text, kilobytes, minutes = case.rsplit(":", 2)
        with tempfile.TemporaryDirectory() as directory:
            data = "--sample" if text == "sample" else write_sample(text, int(kilobytes), Path(directory))
            measurement = measure_training(data, "--minutes", minutes)
        metrics = measurement.result
        bits_per_byte = metrics["test"]["bits_per_byte"]
        compressor_bits_per_byte = metrics["baselines"]["text"]["compressor"]["bits_per_byte"]
        result = {
            "case": case,
            "seconds": measurement.seconds,
            "step_seconds": metrics["train"]["seconds"],
            "hardware": metrics["train"]["hardware"],
            "parameters": metrics["parameters"],
            "epochs": metrics["stages"][0]["epochs"],
            "test_bytes": metrics["test"]["bytes"],
            "bits_per_byte": bits_per_byte,
            "compressor_bits_per_byte": compressor_bits_per_byte,
            "ratio": bits_per_byte / compressor_bits_per_byte,
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    typer.run(main)
