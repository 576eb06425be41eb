"""The doctor's ``--mesh``."""

from lightning_collguard.tools.doctor import mesh


def test_a_mesh_is_laid_out_as_torch_does():
    assert mesh.groups_of(mesh.parse_mesh("2x3"), 6)["dimension 0"] == [
        [0, 3],
        [1, 4],
        [2, 5],
    ]
