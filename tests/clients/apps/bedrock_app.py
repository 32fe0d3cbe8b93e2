"""boto3 on Bedrock's Converse and InvokeModel."""

import json

import boto3

client = boto3.client("bedrock-runtime")


def run(prompt, mode):
    request = {
        "modelId": "global.anthropic.claude-sonnet-4-5-20250929-v1:0",
        "messages": [{"role": "user", "content": [{"text": prompt}]}],
    }
    body = json.dumps({"max_tokens": 500, "messages": [{"role": "user", "content": prompt}]})
    invoke = {"modelId": request["modelId"], "body": body}
    if mode == "invoke":
        return json.load(client.invoke_model(**invoke)["body"])["id"]
    if mode == "invoke-stream":
        return len(list(client.invoke_model_with_response_stream(**invoke)["body"]))
    if mode == "stream":
        return len(list(client.converse_stream(**request)["stream"]))
    return client.converse(**request)["stopReason"]
