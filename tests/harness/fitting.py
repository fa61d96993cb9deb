import torch


def fit(module, data, steps):
    """To the greatest likelihood, by L-BFGS."""
    optimizer = torch.optim.LBFGS(
        module.parameters(), max_iter=steps, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        loss = -module.log_prob(data).mean()
        loss.backward()
        return loss

    optimizer.step(closure)
    return module
