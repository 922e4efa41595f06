"""The key `tracking`, which logs a run to TensorBoard or MLflow."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from .groups import Group


def _without_secret(uri: str) -> str:
    """Return a server's URL, or raise `ValueError`. No error repeats it, since it may hold a password."""
    if re.search(r"[@?#;]", uri):
        raise ValueError(
            "this key is stored with the run, so it takes no password and no query. "
            "Remove it, and put the whole URI in MLFLOW_TRACKING_URI"
        )
    if not re.fullmatch(r"https?://([A-Za-z0-9._-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?(/\S*)?", uri):
        raise ValueError("write http://HOST:PORT or https://HOST. Any other store goes in MLFLOW_TRACKING_URI")
    return uri


def _lower_case(name: Any) -> Any:
    return name.lower() if isinstance(name, str) else name


class Tracking(Group, coerce_numbers_to_str=True):
    """The section `tracking`."""

    key_synonyms = dict.fromkeys(("url", "tracking_uri"), "uri") | {"experiment_name": "experiment"}

    name: Annotated[Literal["tensorboard", "mlflow"], BeforeValidator(_lower_case)]
    uri: Annotated[str, Field(max_length=2048), AfterValidator(_without_secret)] | None = None
    experiment: Annotated[str, Field(min_length=1, max_length=250)] | None = None

    @model_validator(mode="after")
    def _refuse_keys_of_mlflow(self) -> Self:
        if self.name == "tensorboard" and (self.uri or self.experiment):
            raise ValueError("`uri` and `experiment` are MLflow's. TensorBoard's log goes in the run's own folder")
        return self
