import contextlib
import os
import shutil
import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from forgelaunch.errors import BadInput
from forgelaunch.host import devices
from forgelaunch.settings import nodelist
from forgelaunch.starters import slurm, slurm_environment

spans = st.builds(
    lambda first, more, width: f"{first:0{width}}" + (f"-{first + more}" if more else ""),
    st.integers(0, 120),
    st.integers(0, 3),
    st.integers(1, 3),
)
brackets = st.lists(spans, min_size=1, max_size=3).map(lambda each: f"[{','.join(each)}]")
words = st.sampled_from(["g", "ash", "r-", "_b", "x1y"])
items = st.lists(st.tuples(words, brackets).map("".join), min_size=1, max_size=3).map("".join)
lists = st.lists(
    st.sampled_from(["oak", "n7", "n007"]) | items.filter(lambda item: item[0].isalpha()), min_size=1, max_size=3
).map(",".join)


@pytest.fixture(scope="module")
def scontrol(tmp_path_factory):
    if not shutil.which("scontrol"):
        pytest.skip("needs SLURM's scontrol")
    conf = tmp_path_factory.mktemp("slurm") / "slurm.conf"
    conf.write_text("ClusterName=none\nSlurmctldHost=localhost\n")
    environ = {**os.environ, "SLURM_CONF": str(conf)}
    return lambda text: subprocess.check_output(["scontrol", "show", "hostnames", text], env=environ, text=True).split()


@given(lists)
@example("ash,elm[001,003],oak")
@example("g[5-6,1]")
@example("g[009-11]")
@example("g[1-3,2-4]")
@example("r[0-1]_b[0-1]")
def test_lists_expand_as_scontrol_does(scontrol, text):
    names = nodelist.expand(text)
    assert names == scontrol(text)
    assert nodelist.size(text) == len(names)


@given(st.lists(st.from_regex(r"[ab]{1,2}[0-9]{0,3}|10\.0\.0\.[0-9]{1,2}|fd77::[0-9]", fullmatch=True)))
def test_a_compressed_list_expands_to_the_same_names(names):
    assert nodelist.expand(nodelist.compress(names)) == names


@pytest.mark.parametrize(
    "text", ["a[1", "a]", "a[]", "a[3-1]", "a[x]", "a[[1]]", "a[1-999999999999]", "a[1-999]b[1-999]"]
)
def test_bad_lists_are_refused(text):
    with pytest.raises(BadInput):
        nodelist.expand(text)


@given(st.text("ab[]0129,- ٣") | st.text())
def test_any_text_expands_within_the_limit_or_is_refused(text):
    with contextlib.suppress(BadInput):
        assert len(nodelist.expand(text)) <= nodelist.MAX_HOSTS


def test_slurms_counts():
    assert slurm_environment.counts({"N": "2(x3),1"}, "N", 4) == (2, 2, 2, 1)
    assert [devices.slurm_gpu_count(text) for text in ("4", "a100:4", "a100:2,v100:1", "")] == [4, 4, 3, 0]
    shown = "  Nodes=g[1-2] CPU_IDs=0 Mem=0 GRES=gpu:a100:2(IDX:0,3),shard:9\n  Nodes=g3 CPU_IDs=0 Mem=0 GRES="
    assert slurm.read_grant(shown).gpus == {"g1": 2, "g2": 2, "g3": 0}
    with pytest.raises(BadInput, match="N='2'"):
        slurm_environment.counts({"N": "2"}, "N", 4)
