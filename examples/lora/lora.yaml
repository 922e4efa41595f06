# Needs the extra `lora`, and a folder with DBPedia's train.csv and test.csv:
#   fedwitness run examples/lora/lora.yaml --set data.path=dbpedia_csv
rounds: 4
data: {name: "lora.py:articles", samples_per_client: 128}
model: "lora.py:classifier"
clients: {count: 3, batch_size: 16, optimizer: adam, learning_rate: 0.005}
server: {aggregator: median}
workers: 1
