from gpuplan.launcher.ipc.messages import Fault
from gpuplan.launcher.pool.request_queue import RequestQueue
from gpuplan.launcher.request import GenerateRequest

CRASH = Fault("crash", "device-side assert")


def filled(count):
    queue = RequestQueue()
    queue.add(GenerateRequest(id, (1, 2, 3), 5) for id in range(count))
    return queue


def ids(requests):
    return [request.id for request in requests]


def test_requeued_requests_keep_their_order_and_go_first():
    queue = filled(5)
    assert queue.requeue(queue.take(3, (), True), CRASH) == []
    assert ids(queue.take(9, (), True)) == [0, 1, 2, 3, 4]


def test_a_fault_that_is_not_theirs_never_counts_against_requests():
    queue = filled(2)
    for _ in range(10):
        assert queue.requeue(queue.take(2, (), True), None) == []
    assert ids(queue.take(2, (), True)) == [0, 1]


def test_after_two_deaths_requests_run_alone_on_the_soundest_replica_and_after_four_they_fail():
    queue = filled(3)
    for _ in range(2):
        queue.requeue(queue.take(2, (), True), CRASH)
    assert ids(queue.take(9, (), takes_suspects=False)) == [2]
    assert queue.take(9, in_flight=[2], takes_suspects=True) == []

    alone = queue.take(9, (), True)
    assert (ids(alone), queue.quarantined([0]), queue.take(9, [0], True)) == ([0], 0, [])
    assert queue.requeue(alone, CRASH) == []
    (failed,) = queue.requeue(queue.take(9, (), True), CRASH)
    assert failed.id == 0
    assert "(3 prompt tokens, up to 5 new) stops its worker each time, even alone: device-side assert" in failed.error
    assert queue.drain() == [1]


def test_a_replica_gets_the_rest_of_a_group_unless_that_is_too_many():
    def taken(group_size, wanted, own_tokens=5):
        queue = RequestQueue()
        prompts = [(0,) * 50 + (1 + n // group_size,) * 100 + (n,) * own_tokens for n in range(40)]
        queue.add(GenerateRequest(id, prompt, 5) for id, prompt in enumerate(prompts))
        return len(queue.take(wanted, (), True, max_extra=8))

    assert [taken(6, wanted) for wanted in (1, 6, 7, 12)] == [6, 6, 12, 12]
    assert taken(9, 1) == 9
    assert taken(10, 1) == 1
    assert taken(1, 3) == 3
    assert taken(6, 1, own_tokens=1000) == 1  # they share too little
