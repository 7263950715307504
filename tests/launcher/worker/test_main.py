from dataclasses import replace

from gpuplan.launcher.worker.main import environment
from tests.support.engines import assignment_of, planned


def test_a_rank_sees_its_replicas_cards_by_uuid_and_the_users_own_settings_stand(tiny):
    model, plan = planned(tiny("llama"), pipeline=2)
    on_cards = (replace(p, device=replace(p.device, kind="cuda", uuid=f"GPU-{p.stage}")) for p in plan.placements)
    replica = replace(plan.replicas[0], placements=tuple(on_cards))
    assignment = replace(assignment_of(model, plan, ""), replica=replica)
    usual = environment(assignment, 1, {"CUDA_VISIBLE_DEVICES": "3,4"})
    assert usual["CUDA_VISIBLE_DEVICES"] == "GPU-0,GPU-1"
    assert {"PYTORCH_CUDA_ALLOC_CONF", "GOMP_SPINCOUNT"} <= usual.keys()
    own = environment(assignment, 1, {"PYTORCH_ALLOC_CONF": "x", "OMP_WAIT_POLICY": "ACTIVE"})
    assert not {"PYTORCH_CUDA_ALLOC_CONF", "GOMP_SPINCOUNT"} & own.keys()
