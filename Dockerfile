# Any base with Python 3.11 or later, pip and useradd will do.
ARG BASE=python:3.11-slim
FROM $BASE

# PyTorch's default build for Linux brings several gigabytes of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt /tmp/constraints.txt
RUN pip install --no-cache-dir --constraint /tmp/constraints.txt --index-url "$TORCH_INDEX" --no-deps torch

ARG EXTRAS=fabric
COPY . /tmp/source
RUN case ",$EXTRAS," in *,flower,*) sed -i '/too new for Flower/d' /tmp/constraints.txt ;; esac
RUN pip install --no-cache-dir --constraint /tmp/constraints.txt "/tmp/source[$EXTRAS]" && rm -r /tmp/source

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 10001 silo && install -d -o silo -g silo /silo /silo/state /silo/mailbox
USER 10001
WORKDIR /silo
ENTRYPOINT ["fedwitness"]
