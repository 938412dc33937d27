"""Shows what a published drafter has guessed from."""

from modeling_tidar.draft_models.line_proposer import LineProposer
from modeling_tidar.engine.row import Row


def texts_of_drafts(monkeypatch, most_guesses):
    """Has each row's drafter guess as far as it can. Returns what gets the text up to each draft's root."""
    texts, draft = {}, Row.draft

    def noting(row, *args):
        texts[made := draft(row, *args)] = list(row.tokens)
        return made

    def best_depth(proposer, draft, rows):
        return min(most_guesses, proposer._most_guesses, draft.search.depth) if draft.is_prefilled else 0

    monkeypatch.setattr(Row, "draft", noting)
    monkeypatch.setattr(LineProposer, "best_depth", best_depth)
    return texts
