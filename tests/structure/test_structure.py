"""Geometry against SciPy, biotite and plain formulas, on generated chains or those of BACKBONES."""

import math
import os

import biotite.structure as biotite
import numpy as np
import pytest
import torch
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import masked_layers as ml
from benchmarks.measure import peak_bytes
from examples.structure import backbones
from masked_layers import structure
from masked_layers._structure import pairs

from .. import geometry
from ..operations import gradients

TURN = torch.tensor(Rotation.from_rotvec([0.3, -1.1, 2.0]).as_matrix())
LINE = torch.arange(5.0)[:, None] * torch.tensor([1.0, 2.0, -1.0])
SHAPES = {
    "none": torch.zeros(0, 3),
    "one": torch.ones(1, 3),
    "coincident": torch.full((5, 3), 0.1),
    "two": LINE[:2],
    "collinear": LINE,
    "square": torch.tensor([[1.0, 0, 0], [0, 1, 0], [-1, 0, 0], [0, -1, 0]]),
    "octahedron": torch.cat([torch.eye(3), -torch.eye(3)]),
    "irregular": torch.randn(6, 3, generator=torch.Generator().manual_seed(0)),
}


@pytest.fixture(scope="module")
def chains():
    """True and noisy atoms [chains, residues, 4, 3] with NaN where missing, and their mask."""
    files = os.environ.get("BACKBONES")
    found = backbones.read([files]) if files else backbones.generate(5)
    true = ml.pad_sequences([chain.atoms.double() for chain in found], value=math.nan)[0]
    noise = torch.randn(true.shape, generator=torch.Generator().manual_seed(0))
    return true, (true + noise) @ TURN + 30, true.isfinite().all(-1)


@pytest.fixture(params=[None, 300], ids=["whole", "small_blocks"])
def blocks(request, monkeypatch):
    if request.param:
        for name in ("_PAIRS_ON_CPU", "_MOST_PAIRS_KEPT"):
            monkeypatch.setattr(pairs, name, request.param)


def c_alphas(chains):
    return [tensor[:, :, 1] for tensor in chains]


def losses(points, target, mask):
    def frames(x):
        return structure.frames_from_points(x.roll(1, -2), x, x.roll(-1, -2), whole)

    whole = mask & mask.roll(1, -1) & mask.roll(-1, -1)
    return {
        "distances": structure.distances(points, mask),
        "neighbors": structure.nearest_neighbors(points, mask, 3, include_self=True)[0],
        "superpose": structure.superpose(points, target, mask),
        "rmsd": structure.rmsd(points, target, mask),
        "unaligned": structure.rmsd(points, target, mask, align=False),
        "lddt": structure.lddt(points, target, mask, per_point=True),
        "frames": frames(points),
        "fape": structure.fape(frames(points), frames(target), whole, points, target, mask, eps=0),
    }


@pytest.mark.parametrize("mirror", [1, -1])
def test_superposition_equals_scipy_and_never_mirrors(chains, mirror):
    true, noisy, mask = c_alphas(chains)
    noisy, weights = noisy * mirror, torch.rand(mask.shape, dtype=torch.float64)
    moved = structure.superpose(noisy, true, mask, weights=weights)
    rmsd = structure.rmsd(noisy, true, mask, weights=weights)
    for i, m in enumerate(mask):
        w = weights[i, m].numpy()
        sides = [side[i, m].numpy() for side in (true, noisy)]
        centres = [np.average(side, 0, w) for side in sides]
        rotation, error = Rotation.align_vectors(sides[0] - centres[0], sides[1] - centres[1], w)
        wanted = rotation.apply(sides[1] - centres[1]) + centres[0]
        np.testing.assert_allclose(moved[i, m], wanted, atol=1e-8)
        np.testing.assert_allclose(rmsd[i], error / math.sqrt(w.sum()))


def test_lddt_equals_biotite(chains, blocks):
    true, noisy, mask = c_alphas(chains)
    whole, each = (structure.lddt(noisy, true, mask, per_point=p) for p in (False, True))
    for i, m in enumerate(mask):
        atoms = biotite.AtomArray(int(m.sum()))
        atoms.coord, atoms.res_id = true[i, m].numpy(), np.arange(len(atoms))
        # biotite works in float32, so a pair may cross a threshold.
        np.testing.assert_allclose(whole[i], biotite.lddt(atoms, noisy[i, m].numpy()), atol=2e-4)
        wanted = np.nan_to_num(biotite.lddt(atoms, noisy[i, m].numpy(), "atom"))
        assert np.isclose(each[i, m], wanted).mean() > 0.98
        assert_close(whole[i], geometry.lddt(noisy[i, m], true[i, m], 15))


def test_neighbors_equal_a_tree_search(chains, blocks):
    _, points, mask = c_alphas(chains)
    distances, indices = structure.nearest_neighbors(points, mask, 4)
    for i, m in enumerate(mask):
        wanted, found = KDTree(points[i, m]).query(points[i, m], 5)
        np.testing.assert_allclose(distances[i, m], wanted[:, 1:])
        assert torch.equal(indices[i, m], m.nonzero()[:, 0][found[:, 1:]])
    assert (indices[~mask] == -1).all()


def test_equally_near_neighbors_come_in_order_whatever_the_padding():
    for extra in (0, 3, 200):
        points = torch.cat([torch.zeros(1, 3), SHAPES["octahedron"], torch.zeros(extra, 3)])
        found = structure.nearest_neighbors(points, torch.arange(7 + extra) < 7, 4)[1]
        assert found[0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("clamp", [3.0, None])
@pytest.mark.parametrize("with_pairs", [False, True])
def test_fape_equals_a_loop_with_gradients(chains, clamp, with_pairs, blocks):
    true, noisy, present = (tensor[:4, :60] for tensor in chains)
    noisy, whole, mask = (
        noisy.clone().requires_grad_(),
        present[..., :3].all(-1),
        present.flatten(1),
    )
    allowed = torch.rand(*whole.shape, mask.shape[1]) < (0.5 if with_pairs else 1)
    frames = [structure.frames_from_points(*x.unbind(2)[:3], whole) for x in (noisy, true)]
    points = [x.flatten(1, 2) for x in (noisy, true)]
    options = {"clamp": clamp, "pair_mask": allowed if with_pairs else None}
    result = structure.fape(*frames, whole, *points, mask, **options)
    wanted = torch.stack(
        [
            geometry.fape(
                *(geometry.frames(*x[i, w].unbind(1)[:3]) for x in (noisy, true)),
                *(x[i, m] for x in points),
                allowed[i][w][:, m],
                clamp,
            )
            for i, (w, m) in enumerate(zip(whole, mask, strict=True))
        ]
    )
    assert_close(result, wanted)
    slopes = [torch.autograd.grad(y.sum(), noisy, create_graph=True)[0] for y in (result, wanted)]
    assert_close(*slopes)
    assert_close(*(torch.autograd.grad(slope.square().sum(), noisy) for slope in slopes))


def test_what_is_in_no_included_pair_is_inert():
    frames, points, yes = torch.eye(4).repeat(2, 1, 1), torch.ones(2, 3), torch.ones(2)
    frames[1], points[1] = math.nan, math.nan
    inputs, allowed = (
        (frames.requires_grad_(), points.requires_grad_()),
        torch.eye(2) * yes.cumsum(0).eq(1),
    )
    loss = structure.fape(
        frames, frames.detach(), yes, points, points.detach() * 0, yes, pair_mask=allowed
    )
    assert_close(loss, torch.tensor(3.0001).sqrt() / 10)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(loss, inputs))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("other", ["same", "turned", "mirrored", "irregular"])
@pytest.mark.parametrize("shape", SHAPES)
def test_gradients_are_finite_for_every_degenerate_shape(shape, other, dtype):
    first = SHAPES[shape].double()
    second = {"same": first, "turned": first @ TURN, "mirrored": -first}.get(other)
    second = SHAPES["irregular"][: len(first)].double() if second is None else second
    best = geometry.rmsd(first, second, torch.ones(len(first), 1)) if len(first) > 2 else None
    missing, mask = torch.full((1, 3), math.nan), torch.arange(len(first) + 1) < len(first)
    sides = [torch.cat([side, missing]).to(dtype).requires_grad_() for side in (first, second)]
    for points, target in (sides, sides[::-1]):
        results = losses(points, target, mask)
        if best is not None:
            assert_close(results["rmsd"].double(), best, rtol=0, atol=20 * torch.finfo(dtype).eps)
        for name, result in results.items():
            total = (result * torch.randn_like(result)).sum()
            grads = torch.autograd.grad(total, sides, materialize_grads=True)
            assert all(tensor.isfinite().all() for tensor in (result, *grads)), name


@pytest.mark.parametrize("shape", ["square", "octahedron", "irregular"])
@pytest.mark.slow(cases=1)
def test_a_symmetric_shape_has_true_gradients_at_a_perfect_fit(shape):
    points = SHAPES[shape].double()
    inputs = [t.requires_grad_() for t in (points.clone(), points @ TURN, points[:, 0] * 0 + 1)]

    def moved(points, target, weights):
        return structure.superpose(points, target, torch.ones(len(points)), weights=weights)

    assert gradcheck(moved, inputs, check_forward_ad=True)
    assert gradgradcheck(moved, inputs)


@pytest.mark.parametrize("thickness", [1e-1, 1e-3])
def test_a_thin_rod_has_true_gradients(thickness):
    points = torch.randn(8, 3, dtype=torch.float64) * torch.tensor([1, thickness, thickness])
    sides = [t.requires_grad_() for t in (points, (points + thickness * torch.randn(8, 3)) @ TURN)]
    found = structure.superpose(*sides, torch.ones(8)), geometry.superpose(*sides, torch.ones(8, 1))
    assert_close(*(gradients(moved, *sides) for moved in found), rtol=1e-5, atol=1e-5)


def test_gradcheck(blocks):
    sides = [torch.randn(2, 14, 3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    mask = torch.arange(14) < torch.tensor([[14], [9]])
    assert gradcheck(lambda *sides: tuple(losses(*sides, mask).values()), sides, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32], ids=str)
def test_frames_are_rotations_even_where_the_points_span_no_plane(dtype):
    corners = torch.randint(-1, 2, (3, 2000, 3))
    frames = structure.frames_from_points(*corners.to(dtype), torch.ones(2000))
    rotations = frames[:, :3, :3]
    assert_close(rotations.mT @ rotations, torch.eye(3).expand_as(rotations))
    assert_close(rotations.det(), torch.ones(2000))
    spans = torch.linalg.cross(corners[0] - corners[1], corners[2] - corners[1]).any(-1)
    assert_close(frames[spans], geometry.frames(*corners[:, spans].double()).float())


def test_far_from_the_origin_only_the_coordinates_own_rounding_counts(chains):
    true, noisy, mask = (tensor[:, :100] for tensor in c_alphas(chains))
    far = [(side + 1000).float() for side in (noisy, true)]
    found, wanted = losses(*far, mask), losses(*(side.double() for side in far), mask)
    assert (found.pop("lddt") - wanted.pop("lddt")).abs().mean() < 1e-4
    assert_close(found, wanted, rtol=1e-6, atol=1e-7, check_dtype=False)


def test_the_rmsd_of_a_turned_copy_in_bfloat16():
    points = torch.tensor([[0, 0, 0], [1, 0, 0], [0, 2, 0], [0, 0, 3], [math.nan] * 3]).bfloat16()
    with torch.autocast("cpu"):
        result = structure.rmsd(points.requires_grad_(), points.roll(1, 1), torch.arange(5) < 4)
    assert result < 1e-6
    assert torch.autograd.grad(result, points)[0].isfinite().all()


def test_leading_axes_change_nothing_and_a_target_may_be_shared(blocks):
    points, target, mask = torch.randn(2, 3, 12, 3), torch.randn(3, 12, 3), torch.rand(3, 12) < 0.8
    together = losses(points, target[None].expand_as(points), mask[None])
    assert_close(structure.rmsd(points, target[None], mask[None]), together["rmsd"])
    alone = losses(points[1, 2], target[2], mask[2])
    assert_close({name: result[1, 2] for name, result in together.items()}, alone)


@pytest.mark.parametrize("name", ["lddt", "nearest_neighbors", "fape"])
def test_memory_is_linear(name):
    """One float32 matrix of these pairs would take 36 MB."""
    points, mask = (torch.randn(3000, 3) * 20).requires_grad_(), torch.ones(3000)
    frames = structure.frames_from_points(*torch.randn(3, 3000, 3), mask)
    calls = {
        "lddt": lambda: structure.lddt(points, points, mask),
        "nearest_neighbors": lambda: structure.nearest_neighbors(points, mask, 8)[0],
        "fape": lambda: structure.fape(frames, frames, mask, points, points * 2, mask),
    }
    assert peak_bytes(lambda: calls[name]().sum().backward(), torch.device("cpu")) < 16e6


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((3, 5), (3, 5), (3,)), r"points must be \[\*, N, 3\]"),
        (((5, 3), (1, 3), (5,)), "must hold 5 items"),
        (((5, 5, 3), (5, 3), (5, 5)), r"target\[None\]"),
        (((5, 5, 3), (5, 5, 3), (5,)), r"mask\[None\]"),
    ],
)
def test_shapes_that_would_need_a_guess_are_refused(shapes, message):
    with pytest.raises(ValueError, match=message):
        structure.rmsd(*map(torch.ones, shapes))


def test_lddt_leaves_out_the_pairs_within_a_residue():
    target = torch.tensor([[0.0, 0, 0], [1.5, 0, 0], [4, 0, 0], [5.5, 0, 0]])
    points, residue = (
        target + torch.tensor([0, 0, 9, 9])[:, None] * torch.eye(3)[0],
        torch.arange(4) // 2,
    )
    assert_close(ml.structure.lddt(points, target, None), torch.tensor(1 / 3))
    assert ml.structure.lddt(points, target, None, pair_mask=residue[:, None] != residue) == 0


def test_lddt_of_each_point_under_a_pair_mask():
    points, target = 3 * torch.randn(2, 9, 3).double()
    mask, pairs = torch.arange(9) != 4, torch.rand(9, 9) < 0.6
    pairs[7], pairs[:, 7] = False, False
    errors = (torch.cdist(points, points) - torch.cdist(target, target)).abs()
    near = (
        pairs
        & ml.pair_mask(mask)
        & ~torch.eye(9, dtype=torch.bool)
        & (torch.cdist(target, target) < 8)
    )
    kept = sum((errors < threshold) & near for threshold in (0.5, 1, 2, 4))
    points[[4, 7]] = torch.nan  # one is excluded, and the other in no pair
    found = ml.structure.lddt(points, target, mask, cutoff=8, per_point=True, pair_mask=pairs)
    assert_close(found, kept.sum(1).double() / (4 * near.sum(1)).clamp_min(1))


@pytest.mark.parametrize("dimension", [1, 2, 5, 40])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_distances_and_neighbours_in_any_dimension(dimension, requires_grad):
    points, mask = torch.randn(7, dimension).double(), torch.arange(7) % 3 > 0
    wanted = geometry.distances(points[mask], points[mask])
    points = ml.fill_padding(points, mask, torch.nan).requires_grad_(requires_grad)
    assert_close(ml.structure.distances(points, mask)[mask][:, mask], wanted)
    nearest, indices = ml.structure.nearest_neighbors(points, mask, 2)
    assert_close(nearest[mask], wanted.sort().values[:, 1:3])
    assert torch.equal(indices[mask], mask.nonzero()[wanted.argsort()[:, 1:3], 0])


def test_changing_a_pair_mask_before_a_blocked_backward_is_an_error(monkeypatch):
    monkeypatch.setattr("masked_layers._structure.pairs._MOST_PAIRS_KEPT", 4)
    frames, points = torch.randn(2, 3, 4, 4), torch.randn(2, 5, 3, requires_grad=True)
    pairs = torch.ones(3, 5, dtype=torch.bool)
    loss = ml.structure.fape(*frames, None, *points, None, pair_mask=pairs)
    pairs[0] = False
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
