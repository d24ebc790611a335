"""The model of both Pydantic AI peers."""

from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


class StreamedModel(OpenAIChatModel):
    """Streams every request. An event handler would too, but costs a durable step for each tool event."""

    def __init__(self, url):
        super().__init__("instant", provider=OpenAIProvider(base_url=url, api_key="none"))

    async def request(self, messages, model_settings, model_request_parameters):
        async with self.request_stream(messages, model_settings, model_request_parameters) as response:
            async for _ in response:
                pass
        return response.get()
