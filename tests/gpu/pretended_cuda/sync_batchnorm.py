"""CPU versions of the five kernels behind nn.SyncBatchNorm, which torch has only for CUDA.

Maps are (batch, channels, ...). Statistics are (channels,), and float32 whatever the maps' type.
"""

import torch


def install():
    """Register the kernels."""
    torch.library.impl("aten::batch_norm_stats", "cpu", _local_statistics)
    torch.library.impl("aten::batch_norm_gather_stats_with_counts", "cpu", _global_statistics)
    torch.library.impl("aten::batch_norm_elemt", "cpu", _normalise)
    torch.library.impl("aten::batch_norm_backward_reduce", "cpu", _gradient_sums)
    torch.library.impl("aten::batch_norm_backward_elemt", "cpu", _input_gradient)


def _rows(maps):
    """(positions, channels), against which statistics broadcast."""
    return maps.movedim(1, -1).reshape(-1, maps.shape[1]).float()


def _shaped_like(maps, rows):
    result = torch.empty_like(maps)
    result.movedim(1, -1).copy_(rows.view(maps.movedim(1, -1).shape))
    return result


def _local_statistics(maps, eps):
    rows = _rows(maps)
    return rows.mean(0), torch.rsqrt(rows.var(0, correction=0) + eps)


def _global_statistics(maps, means, inverse_stds, running_mean, running_var, momentum, eps, counts):
    """`means` and `inverse_stds` have a row for each rank."""
    total = counts.float().sum()
    shares = counts.float() / total
    mean = shares @ means
    within, between = inverse_stds.pow(-2) - eps, (means - mean).square()
    variance = shares @ (within + between)
    for running, latest in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.data.mul_(1 - momentum).add_(latest, alpha=momentum)
    return mean, torch.rsqrt(variance + eps)


def _normalise(maps, weight, bias, mean, inverse_std, eps):
    rows = (_rows(maps) - mean) * inverse_std
    rows = rows if weight is None else rows * weight
    return _shaped_like(maps, rows if bias is None else rows + bias)


def _gradient_sums(gradient, maps, mean, inverse_std, weight, *wanted):
    """The two sums that the ranks add up, then this rank's gradients of the weight and of the bias."""
    plain, centred = _rows(gradient).sum(0), (_rows(gradient) * (_rows(maps) - mean)).sum(0)
    return plain, centred, centred * inverse_std, plain.clone()


def _input_gradient(gradient, maps, mean, inverse_std, weight, plain, centred, counts):
    through_statistics = (plain + (_rows(maps) - mean) * centred * inverse_std.square()) / counts.sum()
    rows = (_rows(gradient) - through_statistics) * inverse_std
    return _shaped_like(maps, rows if weight is None else rows * weight)
