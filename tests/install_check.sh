#!/usr/bin/env bash
# Runs the quickstart from a plain install of SOURCE, a wheel or a URL, in a new environment in the current folder.
# With --extras, it then adds each extra alone to that install, uses it, and removes it again.
# Usage: install_check.sh SOURCE [--extras]
set -euo pipefail
source=$1 checkout=$(dirname "$(dirname "$(realpath "$0")")")
"${PYTHON:-python3}" -m venv env
PATH=$PWD/env/bin:$PATH PORT=${PORT:-8765}
install() { pip install --quiet --constraint "$checkout/constraints.txt" "$1"; }
packages() { pip list --format freeze | cut -d = -f 1 | sort; }
one_step() { adaptgrit train --config quickstart --max_steps 1 --quiet --output_dir "runs/$1" --report_to "$1"; }

use_baselines() {
    adaptgrit eval sentence-transformers/all-MiniLM-L6-v2 --eval_data "$checkout/configs/quickstart/heldout_pairs.jsonl"
}
use_documents() {
    mkdir manuals
    echo "# Tank" $'\n\nRefill the tank once a week.' >manuals/tank.md
    echo "<h1>Lamp</h1><p>The lamp runs for 16 hours a day.</p>" >manuals/lamp.html
    adaptgrit ask merged --corpus manuals --prompt "How long is the lamp on?" --max_new_tokens 16
    python -c "import mammoth, openai, pypdfium2"
}
use_serve() {
    adaptgrit serve merged --host 127.0.0.1 --port "$PORT" &
    curl --silent --show-error --fail --retry 60 --retry-delay 1 --retry-connrefused "http://127.0.0.1:$PORT/v1/chat/completions" \
        -d '{"model": "merged", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}' || status=$?
    kill $!
    wait $!
    return "${status:-0}"
}
use_gguf() {
    python -c "import sentencepiece"
    if [[ -v LLAMA_CPP ]]; then
        adaptgrit merge runs/quickstart --output_dir with-gguf --gguf Q8_0 --llama_cpp "$LLAMA_CPP"
    fi
}
use_tensorboard() { one_step tensorboard; }
use_wandb() { WANDB_MODE=offline one_step wandb; }

install "$source"
adaptgrit train --config quickstart
adaptgrit merge runs/quickstart --output_dir merged
[[ ${2:-} == --extras ]] || exit 0

packages >plain.txt
for extra in baselines documents serve gguf tensorboard wandb; do
    printf '\n== %s\n' "$extra"
    install "${source}[$extra]"
    "use_$extra"
    packages | comm -13 plain.txt - | xargs --no-run-if-empty pip uninstall --quiet --yes
done
