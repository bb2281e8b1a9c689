"""The memory and the traffic of expert, tensor and sequence parallelism, on a model small enough to count by hand."""

import json
import re
from pathlib import Path

import pytest
import transformers
import yaml

from hf_cp_trainer import ContextParallelConfig, cli
from hf_cp_trainer.distributed.mesh import Splits
from hf_cp_trainer.layers.parallel.sizes import ep_sizes
from hf_cp_trainer.memory.allocator import NCCL_BYTES
from hf_cp_trainer.memory.cluster import Cluster
from hf_cp_trainer.memory.estimate import Footprint, Recipe, estimate_peaks, state_bytes
from hf_cp_trainer.memory.sharding import Gathered, Sharding
from hf_cp_trainer.memory.wire import Network, Traffic, step_traffic
from hf_cp_trainer.model.loading import skeleton
from hf_cp_trainer.model.parts import ModelParts

SIZES = {
    "vocab_size": 100,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
}
# The parameters of a layer
ATTENTION = 16 * (16 + 8 + 8 + 16)
MLP = 3 * 16 * 32
EXPERTS = 8 * MLP
NORMS = 2 * 16
ROUTER = 8 * 16
OUTSIDE_LAYERS = 2 * 100 * 16 + 16
ONE_NODE = Network(8, 8, 1, 1)


@pytest.fixture(scope="module")
def dense():
    return ModelParts.of(skeleton(transformers.LlamaConfig(**SIZES)))


@pytest.fixture(scope="module")
def moe():
    return ModelParts.of(skeleton(transformers.MixtralConfig(**SIZES, num_local_experts=8, num_experts_per_tok=2)))


def footprint(parts, sharding, length=64, trains_weights=False, **options):
    config = ContextParallelConfig(**options)
    return Footprint.of(parts, sharding.tokens(length, 1), 1, config, trains_weights, sharding=sharding)


# Memory


def test_a_rank_gathers_its_part_of_the_experts_and_of_the_projections(dense, moe):
    assert Sharding(8, Splits(ep=4, tp=2)).gathered(moe) == [Gathered(NORMS + ROUTER, EXPERTS // 4, ATTENTION // 2)] * 2
    assert Sharding(8, Splits(tp=2)).gathered(dense) == [Gathered(NORMS, 0, (ATTENTION + MLP) // 2)] * 2


def test_a_ranks_own_experts_need_no_buffer():
    layer = Gathered(whole=1, experts=10, projections=100)
    assert Sharding(8, Splits(ep=4)).buffered(layer) == 111
    assert Sharding(8, Splits(ep=8)).buffered(layer) == 101
    assert Sharding(8).buffered(layer._replace(in_place=10)) == 101


@pytest.mark.parametrize(("trains_weights", "copies"), [(False, 2), (True, 4)])
@pytest.mark.parametrize(("chunk", "tokens"), [(1000, 64), (60, 60), (10, 0)])  # at 10, attention is the peak
def test_ep_saves_gathered_experts_and_adds_a_chunks_rows(moe, trains_weights, copies, chunk, tokens):
    plain = footprint(moe, Sharding(8), trains_weights=trains_weights, mlp_chunk_tokens=chunk)
    split = footprint(moe, Sharding(8, Splits(ep=4)), trains_weights=trains_weights, mlp_chunk_tokens=chunk)
    assert plain.layer - split.layer == 2 * (copies * EXPERTS * 3 // 4 - tokens * 2 * 16)
    assert (split.checkpoints, split.attention, split.loss) == (plain.checkpoints, plain.attention, plain.loss)


def test_with_ep_free_memory_is_spent_but_for_the_room_for_uneven_routing(moe):
    def peaks(ep, capacity):
        return estimate_peaks(moe, Recipe(2**20, lora=True), 1, Sharding(8, Splits(ep=ep)), capacity, host_room=0)

    ample = peaks(2, capacity=2**40)
    assert ample.default > ample.kept
    tight = NCCL_BYTES + 1.6 * ample.kept
    assert peaks(1, tight).default > peaks(2, tight).default


def test_tp_splits_attention_and_sequence_parallelism_the_checkpoints_too(dense):
    hidden_state = 2 * 64 * 16
    plain = footprint(dense, Sharding(8))
    tensor = footprint(dense, Sharding(8, Splits(tp=2)))
    sequence = footprint(dense, Sharding(8, Splits(tp=2, sequence_parallel=True)))
    assert [x.checkpoints / hidden_state for x in (plain, tensor, sequence)] == [2, 2, 1]
    assert [x.attention / hidden_state for x in (plain, tensor, sequence)] == [2, 1, 1]
    weights = 2 * 2 * (NORMS + (ATTENTION + MLP) // 2)  # this layer's and the next one's
    mlp = 4.5 * hidden_state  # a rank's half of the MLP is as wide as a hidden state
    assert tensor.layer == weights + mlp + (8 / 2 + 4) * hidden_state
    assert sequence.layer == weights + mlp + (12 / 2 + 2) * hidden_state


def test_tp_leaves_recurrent_layers_whole():
    config = transformers.Qwen3NextConfig(**SIZES, layer_types=["linear_attention", "full_attention"])
    recurrent, attention = Sharding(2, Splits(tp=2)).gathered(ModelParts.of(skeleton(config)))
    gates = 16 * 16
    assert attention.projections - recurrent.projections == (ATTENTION + gates) // 2


def test_cp_and_dp_share_the_ranks_that_tp_leaves(moe):
    cluster = Cluster(8, 8, 80, 2048)
    recipe = Recipe(2**28)
    tensor = cluster.arrangements(moe, recipe, Splits(ep=8, tp=2))
    sequence = cluster.arrangements(moe, recipe, Splits(tp=2, sequence_parallel=True))
    assert [(x.cp, x.dp, x.host_gib) for x in tensor] == [(1, 4, 64), (2, 2, 32), (4, 1, 0)]
    assert [x.host_gib for x in sequence] == [32, 0, 0]  # of two layers, one input is offloaded if none is prefetched


def test_ep_divides_the_ranks_and_the_experts(dense, moe):
    assert ep_sizes(moe, 12) == [1, 2, 4]
    assert ep_sizes(moe, 32) == [1, 2, 4, 8]
    assert ep_sizes(dense, 8) == [1]


# The wire


def test_collectives_on_two_nodes_of_four():
    network = Network(8, 4, inside_gb_per_second=100, between_gb_per_second=10)
    assert network.ring(800, 4) == Traffic(600, 0)
    assert network.ring(800, 8) == Traffic(525, 175)
    assert network.ring(800, 4, stride=2) == Traffic(300, 300)
    assert network.ring(800, 2, stride=4) == Traffic(0, 400)
    assert network.ring(800, 1, stride=8) == Traffic(0, 0)
    assert network.all_to_all(800, 4) == Traffic(600, 0)
    assert network.all_to_all(800, 8) == Traffic(300, 400)
    assert network.seconds(Traffic(200e9, 30e9)) == 5


def test_a_group_that_straddles_two_nodes_sets_the_pace():
    assert Network(12, 4, 1, 1).all_to_all(300, 3) == Traffic(0, 200)


@pytest.mark.parametrize(("lora", "reductions"), [(True, 0), (False, 1)])
@pytest.mark.parametrize(("ep", "experts_received"), [(1, 7 / 8), (2, 1 / 2 * 3 / 4), (8, 0)])
def test_ep_trades_weights_for_tokens(moe, lora, reductions, ep, experts_received):
    traffic = step_traffic(moe, 128, 2, Sharding(8, Splits(ep=ep)), lora, ONE_NODE)
    layer = (NORMS + ROUTER + ATTENTION) * 7 / 8 + EXPERTS * experts_received
    weights = (2 + reductions) * 2 * layer + (1 + reductions) * OUTSIDE_LAYERS * 7 / 8
    rows = 5 * 2 * 64 * 2 * (ep - 1) / ep  # exchanges, layers, tokens and top-k
    assert traffic == {"fsdp": Traffic(2 * weights), "experts": Traffic(2 * 16 * rows), "tp": Traffic()}


def test_sequence_parallelism_moves_tps_bytes_and_fewer_assignments(dense, moe):
    tensor, sequence = (
        step_traffic(moe, 64, 1, Sharding(8, Splits(2, 8, flag)), True, ONE_NODE) for flag in (False, True)
    )
    all_reduce = 2 * 64 * 16  # each of two ranks receives half of a hidden state twice
    assert tensor["tp"] == sequence["tp"] == Traffic(3 * 2 * all_reduce)
    assert tensor["experts"].inside == 2 * sequence["experts"].inside
    assert step_traffic(dense, 64, 1, Sharding(8, Splits(tp=2)), True, ONE_NODE)["tp"] == Traffic(3 * 4 * all_reduce)


# The command


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    """Return a function that runs `plan`. A layer's experts in `moe` take 2.6 GiB."""
    monkeypatch.chdir(tmp_path)
    transformers.MixtralConfig(num_hidden_layers=2).save_pretrained("moe")
    transformers.LlamaConfig(**SIZES).save_pretrained("dense")
    transformers.LlamaConfig(max_position_embeddings=2**20).save_pretrained("llama")
    transformers.GPT2Config(n_layer=1).save_pretrained("gpt2")

    def run(line, status=0):
        assert cli.main(["plan", "--length", "1024", "--gpus", "8", "--lora", *line.split()]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in line else out + err

    return run


def test_plan_compares_each_ep_and_keeps_plain_fsdp_if_it_fits(plan):
    report = plan("moe --json")
    assert report["best"]["ep"] == 1 and "--ep" not in report["best"]["command"]
    assert [row["ep"] for row in report["comparison"]] == [1, 2, 4, 8]
    exchange = report["comparison"][1]["modelled_wire"]["experts"]
    nbytes = 5 * 2 * 1024 * 2 * 4096 * 2 // 2
    assert exchange == {"inside_bytes": nbytes, "between_bytes": 0, "seconds": pytest.approx(nbytes / 350e9)}
    assert "Nothing has run on several GPUs" in plan("moe")
    assert "wire" not in plan("dense")


def test_plan_chooses_ep_if_only_that_fits(plan):
    text = plan("moe --gpu_memory 5")
    assert "--cp 1 --num_processes 8 --ep 8" in text and "ContextParallelConfig(ep_size=8)" in text
    assert "It fits with another `--ep`: 2, 4, 8." in plan("moe --gpu_memory 5 --ep 1", status=1)
    assert "No `--cp` would fit" in plan("moe --gpu_memory 0.5", status=1)


def test_plan_offloads_within_the_host_and_else_names_the_cp_that_fits(plan):
    job = "llama --gpus 1 --length 131072 --gpu_memory 40"
    text = plan(job)
    assert re.search(r"the inputs of \d+ layers offloaded", text) and "kwargs" not in text
    assert "`--cp 2` should fit on 2 GPUs" in plan(f"{job} --host_memory 16", status=1)
    assert "`--cp 2` should fit on 2 GPUs" not in plan(f"{job} --length 1048576 --host_memory 16", status=1)
    assert plan(f"{job} --gpus 2 --host_memory 16 --json")["best"]["cp"] == 2


@pytest.mark.parametrize("job", ["llama --length 131072 --gpu_memory 24", "moe --length 65536 --gpu_memory 14"])
def test_the_best_mode_is_one_that_the_trainer_would_choose(plan, job):
    report = plan(f"{job} --json")
    (best,) = [row for row in report["splits"] if row["cp"] == report["best"]["cp"]]
    assert best["gib"]["default"] >= best["gib"][report["best"]["mode"]]
    assert report["best"]["mode"] == "offloaded" or not best["offloaded_layers"]


def test_four_bit_weights_fit_where_16_bit_ones_do_not(plan):
    job = "llama --gpus 1 --gpu_memory 12"
    assert "Or use `--load_in_4bit`." in plan(job, status=1)
    assert plan(f"{job} --load_in_4bit --json")["best"]["command"].endswith("--lora --load_in_4bit")
    config = transformers.AutoConfig.from_pretrained("llama")
    config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    config.save_pretrained("quantized")
    plan(job.replace("llama", "quantized"))


def test_only_the_decoders_linear_layers_count_as_quantized(dense):
    quantized = 2 * (ATTENTION + MLP)
    saved = state_bytes(dense, Recipe(1, lora=True)) - state_bytes(dense, Recipe(1, lora=True, quantized_bits=4))
    assert saved == quantized * (16 - 4.25) / 8


@pytest.mark.parametrize("gpus_per_node", [8, 4])
def test_plans_command_and_config_carry_the_sizes(plan, gpus_per_node):
    best = plan(f"moe --ep 4 --tp 2 --sequence_parallel --gpus_per_node {gpus_per_node} --json")["best"]
    assert "--ep 4 --tp 2 --sequence_parallel" in best["command"]
    assert best["config"] == "cp1_dp4_tp2.yaml"
    written = yaml.safe_load(Path(best["config"]).read_text())["parallelism_config"]
    assert [written[f"parallelism_config_{axis}_size"] for axis in ("dp_shard", "cp", "tp")] == [4, 1, 2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("moe --ep 3", "does not divide the 8 ranks. On 8 ranks, give one of: 1, 2, 4, 8."),
        ("moe --ep 16 --gpus 16", "does not divide the 8 experts"),
        ("dense --ep 2", "Leave `--ep`"),
        ("dense --tp 3", "does not divide the 8 ranks"),
        ("dense --tp 4", "does not divide the 2 key/value heads. On 8 ranks, give one of: 1, 2."),
        ("gpt2 --tp 2", "Leave `--tp`"),
        ("dense --sequence_parallel", "Give `--tp` 2 or more."),
        ("moe --network_bandwidth 0", "Give a positive"),
    ],
)
def test_plan_refuses_bad_sizes_with_the_remedy(plan, line, message):
    assert message in plan(line, status=2)
