"""Tokenize a chat with its model's template, and find the tokens that the assistant wrote."""

import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import numpy as np

from ...bridge.tensors import Array
from ...common.errors import InputError
from .samples import Chat, Message

_MARKER = re.compile(r"\{%-?\s*generation\s*-?%\}")
# A character for private use, which no template knows.
_PLACEHOLDER = "\U000f0001"


class ChatEncoder:
    """Encodes chats for one tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._template: str | None = tokenizer.chat_template and tokenizer.get_chat_template()
        self._special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}

    def encode(self, chat: Chat) -> tuple[list[int], Array]:
        """Return a chat's tokens, and for each whether it is the assistant's text or ends that."""
        if not self._template:
            return self._encode_plainly(chat)
        if _MARKER.search(self._template) and not chat.first_learned:
            marked = self._tokenizer.apply_chat_template(
                chat.messages, chat.tools, return_dict=True, return_assistant_tokens_mask=True
            )
            return marked["input_ids"], np.array(marked["assistant_masks"], bool)

        text = self._render(chat.messages, chat)
        ids, places = self._tokenize(text, add_special_tokens=False)
        learned = np.zeros(len(ids), bool)
        for turn in range(chat.first_learned, len(chat.messages)):
            if chat.messages[turn]["role"] == "assistant":
                start, end = self._place_of(turn, chat, text)
                if start < end:
                    own = np.flatnonzero((places[:, 1] > start) & (places[:, 0] < end))
                    learned[own[0] : self._end_of_turn(own[-1] + 1, ids, places, text)] = True
        return ids, learned

    def _encode_plainly(self, chat: Chat) -> tuple[list[int], Array]:
        if not chat.is_pair:
            raise InputError(
                "the data holds chats, and the model's tokenizer has no chat template",
                "Give a Jinja file as data.chat_template, or start from a model that has one.",
            )
        prompt, completion = (message["content"] for message in chat.messages)
        ids, places = self._tokenize(prompt + completion, add_special_tokens=True)
        learned, end = places[:, 1] > len(prompt), self._tokenizer.eos_token_id
        if end is None or not learned.any():
            return ids, learned
        kept = len(ids) - (ids[-1] == end)
        return [*ids[:kept], end], np.append(learned[:kept], True)

    def _tokenize(self, text: str, *, add_special_tokens: bool) -> tuple[list[int], Array]:
        found = self._tokenizer(
            text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False
        )
        return found["input_ids"], np.array(found["offset_mapping"], np.int64).reshape(-1, 2)

    def _render(self, messages: Sequence[Message], chat: Chat) -> str:
        return self._tokenizer.apply_chat_template(messages, chat.tools, tokenize=False)

    def _place_of(self, turn: int, chat: Chat, text: str) -> tuple[int, int]:
        """Find a turn as what changes when it is replaced.

        Searching for its words would find them in a question too, and rendering the chat up to it
        fails for templates that treat the last turn differently.
        """
        replaced = [*chat.messages]
        replaced[turn] = {"role": "assistant", "content": _PLACEHOLDER}
        before, _, after = self._render(replaced, chat).partition(_PLACEHOLDER)
        start = len(commonprefix([text, before]))  # noqa: RUF071
        return start, len(text) - len(commonprefix([text[start:][::-1], after[::-1]]))  # noqa: RUF071

    def _end_of_turn(self, stop: int, ids: list[int], places: Array, text: str) -> int:
        """Extend a turn by the special token that follows it, past nothing but white space."""
        for index in range(stop, len(ids)):
            if text[slice(*places[index])].strip():
                return index + 1 if ids[index] in self._special else stop
        return stop
