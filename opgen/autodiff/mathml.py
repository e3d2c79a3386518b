"""Sets the expressions of `opgen.autodiff.formulas` in MathML Core, in their own order. Every name is escaped."""

import html
import re
from typing import Any

import sympy
from sympy.printing.precedence import PRECEDENCE, precedence

_SIGNS = {"<=": "≤", "==": "=", "!=": "≠", "&": "∧", "|": "∨", "^": "⊕", "%": "mod", "~": "¬", "-": "−"}
_BIG = {"sum": "∑", "prod": "∏", "any": "⋁", "all": "⋀", "max": "max", "min": "min"}
_FUNCTIONS = {"sigmoid": "σ", "Abs": "abs", "ceiling": "ceil"}


def _text(tag: str, text: str) -> str:
    return f"<{tag}>{html.escape(text)}</{tag}>"


def _sign(text: str) -> str:
    return _text("mo", _SIGNS.get(text, text))


def _row(*parts: str) -> str:
    return f"<mrow>{''.join(parts)}</mrow>"


def _fenced(inner: str, fences: str = "()") -> str:
    """Only a fence around something tall may stretch. Others would grow to the height of a subscript."""
    stretch = "" if re.search("<mfrac|<mtable|<munder", inner) else ' stretchy="false"'
    return _row(f"<mo{stretch}>{fences[0]}</mo>", inner, f"<mo{stretch}>{fences[1]}</mo>")


def _operand(expression: Any, level: int) -> str:
    """A reduction and a choice have nothing to close them, so they bind no tighter than a sum."""
    open_ended = hasattr(expression, "bare") and type(expression).__name__ in (*_BIG, "where")
    return _fenced(mathml(expression)) if open_ended or precedence(expression) <= level else mathml(expression)


def _negative(term: Any) -> bool:
    first = term.args[0] if term.is_Mul else term
    return bool(first.is_Number and first.is_extended_negative)


def _product(factors: Any) -> str:
    """Without the sign of a leading number."""
    above, below = [], []
    for place, factor in enumerate(factors):
        factor = abs(factor) if factor.is_Number and not place else factor
        if factor.is_Rational:
            above += [sympy.Integer(factor.p)] * (factor.p != 1)
            below += [sympy.Integer(factor.q)] * (factor.q != 1)
        elif factor.is_Pow and factor.exp.is_Rational and factor.exp < 0:
            below.append(factor.base if factor.exp == -1 else sympy.Pow(factor.base, -factor.exp, evaluate=False))
        else:
            above.append(factor)

    def joined(parts: list[Any], bare: bool) -> str:
        texts = [mathml(part) if bare and len(parts) == 1 else _operand(part, PRECEDENCE["Add"]) for part in parts]
        return _row('<mo lspace="0.15em" rspace="0.15em">·</mo>'.join(texts) or _text("mn", "1"))

    return f"<mfrac>{joined(above, True)}{joined(below, True)}</mfrac>" if below else joined(above, False)


def _unsigned(term: Any) -> str:
    if term.is_Mul:
        return _product(term.args)
    return mathml(abs(term)) if _negative(term) else _operand(term, PRECEDENCE["Add"])


def equation(symbol: Any, value: Any) -> str:
    compares = precedence(value) <= PRECEDENCE["Relational"]
    return _row(mathml(symbol), _sign("=="), _fenced(mathml(value)) if compares else mathml(value))


def mathml(expression: Any) -> str:
    """One element."""
    args = expression.args
    if expression.is_Symbol:
        return f'<mi mathvariant="normal" class="name">{html.escape(expression.name)}</mi>'
    if expression.is_Add:
        signed = [_sign("-" if _negative(term) else "+") + _unsigned(term) for term in args]
        return _row(signed[0].removeprefix(_sign("+")), *signed[1:])
    if _negative(expression):
        return _row(_sign("-"), _unsigned(expression))
    if expression.is_Number:
        return _text("mn", "∞" if expression is sympy.oo else sympy.sstr(expression, full_prec=False))
    if expression.is_Mul or (expression.is_Pow and expression.exp.is_Rational and expression.exp < 0):
        return _product(args if expression.is_Mul else [expression])
    if expression.is_Pow and expression.exp == sympy.S.Half:
        return f"<msqrt>{mathml(args[0])}</msqrt>"
    if expression.is_Pow:
        return f"<msup>{_operand(args[0], PRECEDENCE['Pow'])}{mathml(args[1])}</msup>"
    return _function(type(expression).__name__, expression)


def _function(name: str, expression: Any) -> str:
    args, own = expression.args, hasattr(expression, "bare")  # one of the formulas' own notations
    if own and name in _BIG:
        return _row(f"<munder>{_sign(_BIG[name])}{mathml(args[0])}</munder>", _operand(args[1], PRECEDENCE["Add"]))
    if own and name == "where":
        chosen, condition, other = map(mathml, args)
        cases = ((chosen, _text("mtext", "if\u00a0") + condition), (other, _text("mtext", "otherwise")))
        table = "".join(f"<mtr><mtd>{value}</mtd><mtd>{when}</mtd></mtr>" for value, when in cases)
        return _row(_sign("{"), f"<mtable>{table}</mtable>")
    if own and name == "at":
        return _row(_operand(args[0], expression.bare[0]), _fenced(mathml(args[1]), "[]"))
    if own and expression.bare:
        *before, last = (_operand(arg, level) for arg, level in zip(args, expression.bare))
        return _row(*before, _sign(expression.text.replace("{}", "").strip()), last)
    title = f'<mi mathvariant="normal">{html.escape(_FUNCTIONS.get(name, name))}</mi>'
    return _row(title, _fenced(_sign(",").join(map(mathml, args))))
