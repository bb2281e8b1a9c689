"""Keeping text that spells a control token, such as `<|im_end|>`, from acting as one.

An escape character is put inside each such spelling, so that no template, processor or tokenizer recognises it. A copy
of the tokenizer then drops the escapes after it has split off its added tokens, and so reads the spelling as text.
"""

import copy
import re
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from tokenizers import AddedToken, normalizers
from transformers import PreTrainedTokenizerBase

from hf_cp_trainer.data.conversation import MEDIA, Conversation, PlainText, Turn
from hf_cp_trainer.data.template import ESCAPE, ChatTemplate

_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_END_OF_TEXT = re.compile("end.?of.?(text|sentence)", re.IGNORECASE)  # a base model's EOS, which a chat model keeps


class ControlTokens:
    """The tokens that give a conversation its structure: the template's, the processor's, and BOS, EOS and padding.

    Other special tokens, such as Qwen's boxes, are the model's vocabulary, and stay tokens in questions and answers.
    So do those that the template writes inside an answer, if an answer spells them. In a tool's result, which
    comes from outside, no special token and none of the template's acts.
    """

    def __init__(self, template: ChatTemplate, media_ids: list[int]) -> None:
        self.template = template
        tokenizer = template.tokenizer
        special = {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special}
        media = {str(getattr(template.processor, f"{kind}_token", None) or "") for kind in MEDIA}
        media |= set(tokenizer.convert_ids_to_tokens(media_ids))
        named = {*tokenizer.special_tokens_map.values(), *filter(_END_OF_TEXT.search, special)}
        named |= {value for value in vars(template.processor).values() if isinstance(value, str) and value in special}
        always = media | named | template.turn_tokens
        control = always | (special & template.own_tokens)
        self._all = control | special | template.own_tokens
        self._in_questions = _any_of(control)
        self._in_answers = _any_of(always | (control - template.answer_tokens))
        self._in_results = _any_of(self._all)
        self._checked: set[str] = set()

    def escaped(self, example: Conversation | PlainText) -> Conversation | PlainText:
        """Return the example with escapes in its text."""
        if isinstance(example, Conversation):
            turns = [self._escaped_turn(turn) for turn in example.turns]
            tools = self._escaped(example.tools, self._in_questions)
            has_escapes = turns != example.turns or tools != example.tools
            return replace(example, turns=turns, tools=tools, has_escapes=has_escapes)
        if opening := self._in_questions.match(example.prompt or example.completion):
            raise ValueError(
                f"its plain text opens with the special token {opening[0]}, so a template may have been applied "
                "already. Write the row as `messages`, or take the token out."
            )
        completion = example.completion.removesuffix(self.template.tokenizer.eos_token or "")
        ending = example.completion[len(completion) :]
        prompt, completion = self._escaped_pieces([example.prompt, completion], self._in_questions)
        return replace(
            example, prompt=prompt, completion=completion + ending, has_escapes=ESCAPE in prompt + completion
        )

    def removed_from_answer(self, text: str) -> str:
        """Return a generated answer without its control tokens."""
        return self._in_answers.sub("", text)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The tokenizer for text with escapes."""
        if not self.template.tokenizer.is_fast:
            raise ValueError("its text spells a special token, which this tokenizer cannot read as text. Reword it.")
        tokenizer = copy.deepcopy(self.template.tokenizer)
        backend = tokenizer.backend_tokenizer
        steps = [normalizers.Replace(ESCAPE, ""), *filter(None, [backend.normalizer])]
        backend.normalizer = normalizers.Sequence(steps)
        for token in backend.get_added_tokens_decoder().values():
            if token.normalized and token.content in self._all:  # which would be looked for after the escapes are gone
                backend.add_tokens([AddedToken(**token.__getstate__() | {"normalized": False})])
        return tokenizer

    def _escaped_turn(self, turn: Turn) -> Turn:
        tokens = {"assistant": self._in_answers, "tool": self._in_results}.get(turn.role, self._in_questions)
        texts = iter(self._escaped_pieces([part["text"] for part in turn.parts if part["type"] == "text"], tokens))
        return replace(
            turn,
            parts=[part | {"text": next(texts)} if part["type"] == "text" else part for part in turn.parts],
            reasoning=self._escaped(turn.reasoning, self._in_questions),
            calls=self._escaped(turn.calls, self._in_results),
            result_of=self._escaped(turn.result_of, self._in_results),
        )

    def _escaped(self, value: Any, tokens: re.Pattern[str]) -> Any:
        if isinstance(value, dict):
            return {self._escaped(key, tokens): self._escaped(item, tokens) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item, tokens) for item in value]
        return self._escaped_pieces([value], tokens)[0] if isinstance(value, str) else value

    def _escaped_pieces(self, pieces: list[str], tokens: re.Pattern[str]) -> list[str]:
        """Escape texts that follow one another, so that a token may begin in one and end in the next."""
        joined = "".join(pieces)
        if not joined.isascii() and _HALF_A_CHARACTER.search(joined):
            raise ValueError("its text holds half a character, as a lone `\\ud83d` is. Remove that.")
        if not (matches := list(tokens.finditer(joined))):
            return pieces
        for token in {match[0] for match in matches} - self._checked:
            self._check_can_be_text(token)
        places = deque(match.start() + 1 for match in matches)
        escaped = []
        start = 0
        for piece in pieces:
            cuts = [start]
            start += len(piece)
            while places and places[0] <= start:
                cuts.append(places.popleft())
            escaped.append(ESCAPE.join(joined[a:b] for a, b in pairwise([*cuts, start])))
        return escaped

    def _check_can_be_text(self, token: str) -> None:
        ids = self.tokenizer.encode(token[0] + ESCAPE + token[1:], add_special_tokens=False)
        if self.tokenizer.added_tokens_encoder.get(token) in ids:
            raise ValueError(f"its text holds {token}, which this tokenizer reads only as a special token. Reword it.")
        self._checked.add(token)


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    spellings = sorted((token for token in tokens if len(token.strip()) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, spellings)) or "(?!)")
