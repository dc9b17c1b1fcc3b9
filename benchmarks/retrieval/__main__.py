"""Trains with the default settings, and measures retrieval, abstention and what reranking costs. It resumes."""

import argparse
import json
from functools import partial
from pathlib import Path

from benchmarks.harness import kept_result
from benchmarks.retrieval import abstention, cost, quality

_STUDIES = {
    **{name: partial(quality.measure, name) for name in quality.RUNS},
    "stock": quality.measure_in_sentence_transformers,
    "abstention-pubmedqa": abstention.measure_pubmedqa,
    "abstention-xquad": abstention.measure_xquad,
    "citations": abstention.measure_citations,
    "cost": cost.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--questions", nargs="+", choices=_STUDIES, default=list(_STUDIES))
    parser.add_argument("--output_dir", type=Path, default=Path("build/retrieval"))
    args = parser.parse_args()
    args.output_dir.mkdir(parents=True, exist_ok=True)
    for name in args.questions:
        result = kept_result(args.output_dir / f"{name}.json", partial(_STUDIES[name], args.data, args.output_dir))
        print(f"\n{name}")
        for key, value in (result or {}).items():
            print(f"  {key}: {value if isinstance(value, str) else json.dumps(value)}", flush=True)


if __name__ == "__main__":
    main()
