"""Results of rows by mpmath, where torch's own error in float64 would take up most of a limit."""

import mpmath
import torch


def exact_kl(entries, logits, given):
    def probs(row, is_logits):
        weights = [mpmath.exp(each) if is_logits else mpmath.mpf(each) for each in row]
        return [each / mpmath.fsum(weights) for each in weights]

    found = []
    with mpmath.workdps(30):
        for first, second in zip(entries.tolist(), logits.tolist(), strict=True):
            pairs = zip(probs(first, given == "logits"), probs(second, True), strict=True)
            found.append(float(mpmath.fsum(p * mpmath.log(p / q) for p, q in pairs)))
    return torch.tensor(found, dtype=torch.float64)
