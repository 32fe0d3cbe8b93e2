"""The SDK that the example runtime hooks."""


class Client:
    def ask(self, prompt):
        return {"session": "s1", "cost": 0.25, "text": prompt.upper()}
