class WorstClass:
    """The accuracy on the class that the model knows least."""

    def __call__(self, context):
        return {"worst_class": min(context.class_accuracy(label) for label in range(context.data.classes))}
