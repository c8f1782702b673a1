"""No value that a task logs is dropped in silence."""

CLASHING = """
from toys import Toy


class Clashing(Toy):
    def forward(self, batch):
        self.log("size", 7)
        self.log("lr", 7)
        return super().forward(batch)
"""


def test_a_logged_value_whose_name_is_taken_is_reported_once(project):
    (project.path / "clashing.py").write_text(CLASHING)
    printed = project("train", "-q", "-m", "task/name=clashing.py:Clashing", "train/steps=2", "log/images=off").stderr
    assert [line.split("'")[2] for line in printed.splitlines() if "not recorded" in line] == ["lr", "size"]
