"""The ClientApp: it trains on its partition, and evaluates on its part of the test images."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from digits.task import load_digits, network, score

app = ClientApp()


def own_part(split: str, context: Context) -> tuple[torch.Tensor, torch.Tensor]:
    part = slice(context.node_config["partition-id"], None, context.node_config["num-partitions"])
    images, labels = load_digits(split)
    return images[part], labels[part]


@app.train()
def train(message: Message, context: Context) -> Message:
    model, config = network(message.content["arrays"]), message.content["config"]
    images, labels = own_part("train", context)
    optimizer, total = torch.optim.SGD(model.parameters(), lr=config["lr"]), 0.0
    # Seeded by the app, so that Flower's own simulation shuffles alike.
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(config["server-round"]))
    for batch in order.split(context.run_config["batch-size"]):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimizer.step()
        total += loss.item() * len(batch)
    metrics = MetricRecord({"train_loss": total / len(labels), "num-examples": len(labels)})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    images, labels = own_part("test", context)
    figures = score(network(message.content["arrays"]), images, labels)
    return Message(RecordDict({"metrics": MetricRecord(figures | {"num-examples": len(labels)})}), reply_to=message)
