"""Logging, running totals and evaluation. Each returns what it has logged, or its model."""

import io
import math
from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

import samestep as ss
from benchmarks.patterns.kit import fit, loader, net, pattern, setup, train


@pattern
def no_logging(backend):
    model, optimizer = setup(backend)
    for _ in range(2):
        for x, y in backend.batches(loader()):
            fit(model, optimizer, x, y)
    return model


@pattern
def item_after_the_update(backend):
    (model, optimizer), total = setup(backend), 0.0
    for x, y in backend.batches(loader()):
        loss = fit(model, optimizer, x, y)
        total += loss.item() * x.size(0)
    return model, total


@pattern
def zero_grad_after_the_read(backend):
    (model, optimizer), losses = setup(backend), []
    for x, y in backend.batches(loader()):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(float(loss.detach()))
        model.zero_grad()
    return model, losses


@pattern
def item_before_backward(backend):
    (model, optimizer), total = setup(backend), 0.0
    for x, y in backend.batches(loader()):
        loss = F.cross_entropy(model(x), y)
        total += loss.item()  # refused
        train(optimizer, loss)


@pattern
def skips_a_bad_loss(backend):
    model, optimizer = setup(backend)
    for x, y in backend.batches(loader()):
        loss = F.cross_entropy(model(x), y)
        if loss.isnan():  # refused
            continue
        train(optimizer, loss)


@pattern
def stops_at_a_bad_loss(backend):
    model, optimizer = setup(backend)
    for x, y in backend.batches(loader()):
        if not math.isfinite(fit(model, optimizer, x, y).item()):
            raise FloatingPointError
    return model


@pattern
def accuracy_after_the_read(backend):
    (model, optimizer), total, correct = setup(backend), 0.0, 0
    for x, y in backend.batches(loader()):
        outputs = model(x)
        total += train(optimizer, F.cross_entropy(outputs, y)).item()
        _, predicted = outputs.max(1)
        correct += predicted.eq(y).sum().item()
    return model, total, correct


@pattern
def logs_with_the_first_of_three(backend):
    (model, optimizer), log = setup(backend), []
    for i, (x, y) in enumerate(backend.batches(loader())):
        outputs = model(x)
        loss = train(optimizer, F.cross_entropy(outputs, y))
        if i % 3 == 0:
            accuracy = (outputs.argmax(1) == y).float().mean()
            log.append((loss.item(), accuracy.item()))
    return model, log


@pattern
def logs_with_the_last_of_three(backend):
    (model, optimizer), log = setup(backend), []
    for i, (x, y) in enumerate(backend.batches(loader())):
        outputs = model(x)
        loss = train(optimizer, F.cross_entropy(outputs, y))
        if i % 3 == 2:
            accuracy = (outputs.argmax(1) == y).float().mean()
            log.append((loss.item(), accuracy.item()))
    return model, log


@pattern
def logs_the_gradient_norm(backend):
    (model, optimizer), norms = setup(backend), []
    for x, y in backend.batches(loader()):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        norms.append(norm.item())
    return model, norms


@pattern
def logs_the_weights_norm(backend):
    (model, optimizer), norms = setup(backend), []
    for x, y in backend.batches(loader()):
        fit(model, optimizer, x, y)
        norms.append(model[0].weight.norm().item())
    return model, norms


@pattern
def logs_a_weight(backend):
    (model, optimizer), log = setup(backend), []
    for x, y in backend.batches(loader()):
        fit(model, optimizer, x, y)
        log.append(model[0].bias.tolist())  # refused


@pattern
def progress_bar(backend):
    model, optimizer = setup(backend)
    for x, y in (bar := tqdm(backend.batches(loader()), file=io.StringIO())):
        bar.set_description(f"loss {fit(model, optimizer, x, y):.3f}")
    return model, bar.total


@pattern
def on_host_in_the_body(backend):
    (model, optimizer), losses = setup(backend), []
    for x, y in backend.batches(loader()):
        loss = F.cross_entropy(model(x), y)
        backend.on_host(lambda value: losses.append(value.item()), loss)
        train(optimizer, loss)
    return model, losses


@pattern
def total_of_tensors(backend):
    (model, optimizer), total = setup(backend), 0
    for x, y in backend.batches(loader()):
        total += fit(model, optimizer, x, y).detach()
    return model, total.item()


@pattern
def total_on_the_device(backend):
    model, optimizer = setup(backend)
    total = torch.zeros((), device=backend.device)
    for _ in range(2):
        for x, y in backend.batches(loader()):
            total += fit(model, optimizer, x, y).detach()
    return model, total.item()


@pattern
def smoothed_loss(backend):
    model, optimizer = setup(backend)
    smooth = torch.tensor(1.0).to(backend.device)
    for x, y in backend.batches(loader()):
        loss = fit(model, optimizer, x, y)
        smooth = 0.9 * smooth + 0.1 * loss.detach()
    return model, smooth.item()


@pattern
def list_of_losses(backend):
    (model, optimizer), losses = setup(backend), []
    for x, y in backend.batches(loader()):
        losses.append(fit(model, optimizer, x, y).detach())
    return model, torch.stack(losses).tolist()


@pattern
def evaluation_between_epochs(backend):
    (model, optimizer), log = setup(backend, net(nn.BatchNorm1d(8)), ss.SGD), []
    for _ in range(2):
        model.train()
        for x, y in backend.batches(loader()):
            fit(model, optimizer, x, y)
        model.eval()
        total = correct = 0
        with torch.no_grad():
            for x, y in backend.batches(loader()):
                output = model(x)
                total += F.cross_entropy(output, y, reduction="sum").item()
                correct += output.argmax(1).eq(y).sum().item()
        log.append((total, correct))
    return log


@pattern
def evaluation_by_tensors(backend):
    (model, _), correct = setup(backend), 0
    with torch.inference_mode():
        for x, y in backend.batches(loader()):
            correct += (model(x).argmax(1) == y).sum()
    return int(correct)


@pattern
def evaluation_with_gradients(backend):
    (model, _optimizer), correct = setup(backend), 0
    model.eval()
    for x, y in backend.batches(loader()):
        correct += (model(x).argmax(1) == y).sum().item()
    return correct


@pattern
def gathers_predictions(backend):
    (model, _), predictions, labels = setup(backend), [], []
    with torch.no_grad():
        for x, y in backend.batches(loader()):
            predictions.append(model(x).softmax(1).cpu())
            labels.extend(y.cpu().numpy())
    return torch.cat(predictions).tolist(), list(map(int, labels))


@pattern
def accuracy_of_each_class(backend):
    (model, _), hits = setup(backend), Counter()
    with torch.no_grad():
        for x, y in backend.batches(loader()):
            for label, guess in zip(y, model(x).argmax(1), strict=True):
                if label == guess:
                    hits[int(label)] += 1
    return sorted(hits.items())


@pattern
def evaluation_inside_the_loop(backend):
    model, optimizer = setup(backend)
    for x, y in backend.batches(loader()):
        fit(model, optimizer, x, y)
        with torch.no_grad():
            for x, _ in backend.batches(loader()):  # refused
                model(x)


@pattern
def samples_after_the_read(backend):
    model, optimizer = setup(backend)
    for x, y in backend.batches(loader()):
        fit(model, optimizer, x, y).item()  # refused
        with torch.no_grad():
            model(torch.randn_like(x))


@pattern
def peeks_at_a_batch(backend):
    x, _ = next(iter(backend.batches(loader())))
    model, optimizer = setup(backend, nn.Linear(x.shape[1], 3))
    for x, y in backend.batches(loader()):
        fit(model, optimizer, x, y)
    return model


@pattern
def takes_each_batch_by_next(backend):
    (model, optimizer), batches, losses = setup(backend), backend.batches(loader(), 3), []
    while batch := next(batches, None):
        losses.append(fit(model, optimizer, *batch).item())
    return model, losses


@pattern
def asks_for_the_length(backend):
    (model, optimizer), batches = setup(backend), backend.batches(loader())
    for x, y in batches:
        loss = train(optimizer, F.cross_entropy(model(x), y) / len(batches))
        mean = backend.all_reduce(loss, "mean").item()
    return model, mean


@pattern
def asks_whether_the_step_was_skipped(backend):
    (model, optimizer), skipped = setup(backend, skip_nonfinite=True), 0
    for x, y in backend.batches(loader()):
        fit(model, optimizer, x, y)
        skipped += optimizer.step_skipped  # refused


@pattern
def changes_a_result_only_at_first(backend):
    (model, optimizer), log = setup(backend), []
    for i, (x, y) in enumerate(backend.batches(loader())):
        doubled = fit(model, optimizer, x, y).detach() * 2
        if i == 0:
            doubled += 1
        log.append(doubled.item())  # refused
