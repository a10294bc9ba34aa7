#!/bin/sh
# Installs into FOLDER the lowest versions that pyproject.toml allows, and runs the tests that lean on them most.
# It needs uv and about 7 GB, as torch comes with CUDA. Further arguments go to pytest.
set -eu
mkdir -p "${1:?Name a folder.}" && venv=$(cd "$1" && pwd) && shift
cd "$(dirname "$0")/.."
export OMP_NUM_THREADS=1
status=0
install() { uv pip install -q -p "$venv" "$@"; }
check() { "$venv/bin/python" -m pytest -q -p no:cacheprovider --disable-warnings "$@" || status=1; }

uv venv -q --clear -p 3.11 "$venv"
install --resolution lowest-direct -e .
uv pip freeze -q -p "$venv" --exclude-editable > "$venv/lowest.txt"
install -c "$venv/lowest.txt" anthropic hypothesis pytest
install -c constraints.txt --no-deps trl  # for its chat templates
# The lowest transformers cannot run LFM2, the tests' "hybrid", on a trie. It then runs on flat rows.
check "$@" -k 'not (hybrid and trie) or mamba2' \
    tests/test_golden.py::test_the_curves_are_the_stored_ones \
    tests/chat/test_endpoint.py \
    tests/cli/test_commands.py::test_train_eval_and_export \
    tests/cli/test_commands.py::test_bad_input_exits_2_with_one_message_and_leaves_nothing \
    tests/cli/test_commands.py::test_compare_pairs_problems_and_counts_runs \
    tests/cli/test_push.py \
    tests/config/test_config.py \
    tests/data/test_delimited.py \
    tests/model/test_adapters.py \
    tests/model/test_layer_kinds.py::test_logprobs_and_gradients_are_those_of_transformers_on_separate_rows \
    tests/serve/test_chat_server.py \
    tests/trace \
    tests/training/test_stages.py::test_a_plot_is_redrawn_from_its_csv_and_leaves_the_log_alone \
    tests/view/test_server.py

# Extras lift some of the core's packages, so they come second.
extras=$(sed -n 's/.*"espalier-rl\(\[.*\]\)".*/\1/p' pyproject.toml)
install --resolution lowest-direct -e ".$extras"
check "$@" \
    tests/coding/test_busy_clusters.py \
    tests/coding/test_swe_bench.py \
    tests/cluster/test_ray.py::test_a_trainer_on_a_cluster_works_as_in_one_process_and_fetches_only_tokens_that_are_read \
    tests/data/test_sources.py::test_a_hub_name_picks_the_config_and_the_split \
    tests/envs/test_gym.py \
    tests/envs/test_mcp.py::test_each_episode_has_every_page_of_tools_and_a_session_of_its_own \
    tests/online/test_bundle.py::test_the_runner_follows_torch_through_replay_and_restarts \
    tests/online/test_cases.py::test_the_bundle_follows_the_learner_through_restarts \
    tests/serve/test_openenv.py::test_an_outcomes_feedback_crosses_the_server \
    tests/training/test_trackers.py
exit $status
