from tests.clients.common import MODEL


def test_every_listed_model_can_be_retrieved(client):
    models = list(client.models.list())
    assert {MODEL, f"{MODEL}:plain"} <= {model.id for model in models}
    # Like a hub id, the folder's name has slashes, which the SDK escapes.
    assert any("/" in model.id for model in models)
    assert [client.models.retrieve(model.id) for model in models] == models
