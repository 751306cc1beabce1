from tests.support.tapes import add, vector
from tvm_cutlass_eval.kernels.call import Address, HostCall
from tvm_cutlass_eval.link.layout import MemoryLayout
from tvm_cutlass_eval.plan.plan import Buffer, Plan


def test_the_launches_of_a_lane_share_one_room_for_their_workspaces():
    x, y = vector("input"), vector("output")
    launches = tuple(add(x, x, y, lane=lane)[0] for lane in (0, 1, 0))
    sizes = [(300, 100), (100,), (600,)]
    workspaces = [tuple(Address(Buffer("scratch", "uint8", size)) for size in each) for each in sizes]
    layout = MemoryLayout(Plan((x,), (y,), launches), [[HostCall("use", each)] for each in workspaces])
    assert [[layout.place(each)[1] for each in own] for own in workspaces] == [[0, 512], [768], [0]]
    assert layout.scratch_bytes == 1024
