//! The syntax tree. The parser builds it, and name resolution then fills in each name's
//! [`Binding`].

use hocket_plan::{Element, Kind, Layout};
use strum::{EnumMessage, EnumString, IntoStaticStr, VariantNames};

use crate::sources::Span;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ItemId(pub u32);

/// A predefined name, which is visible in every algorithm and in the functions that it calls.
/// Editors show the comments on the variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumMessage, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum Predefined {
    /// The list of all ranks.
    All,
    /// The number of chunks in each part, as given in the algorithm's header.
    Chunks,
    /// The input buffers. `input[r][c]` is chunk `c` of rank `r`. They cannot be written.
    Input,
    /// `neighbours[r]` is the list of the ranks to which rank `r` has a link.
    Neighbours,
    /// For each node, the list of its ranks.
    Nodes,
    /// The output buffers. `output[r][c]` is chunk `c` of rank `r`.
    Output,
    /// For each position in a node, the list of the ranks at that position.
    Rails,
    /// The number of ranks.
    Ranks,
    /// A list of rings that follow the machine's links, with the best first.
    Rings,
    /// The root rank of a `broadcast`, `reduce`, `gather` or `scatter`.
    Root,
}

/// A built-in function. Editors show the comments on the variants.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, EnumMessage, EnumString, IntoStaticStr, VariantNames,
)]
#[strum(serialize_all = "snake_case")]
pub enum Builtin {
    /// `abs(n)` is the absolute value of a number.
    Abs,
    /// `enumerate(list)` pairs each position with the item at that position.
    Enumerate,
    /// `len(x)` counts the items of a list, or the ranks or the chunks of a buffer.
    Len,
    /// `log2(n)` is the base-2 logarithm of a positive number, rounded up.
    Log2,
    /// `max(a, b, ...)` is the largest of several numbers, or of a list of numbers.
    Max,
    /// `min(a, b, ...)` is the smallest of several numbers, or of a list of numbers.
    Min,
    /// `pairs(list)` pairs each item with the next one.
    Pairs,
    /// `powers_of_two(n)` lists the powers of two that are less than `n`.
    PowersOfTwo,
    /// `print(a, b, ...)` shows values and texts when the program is checked.
    Print,
    /// `reduce(a, b, ...)` combines chunks with the caller's operator, in the order given.
    Reduce,
    /// `reverse(list)` has the items in the opposite order.
    Reverse,
    /// `rotate(list, k)` starts the list at position `k` and wraps around.
    Rotate,
    /// `row_max(x)` gives the greatest element of each row of a formula.
    RowMax,
    /// `row_mean(x)` gives the mean of each row of a formula.
    RowMean,
    /// `row_sum(x)` gives the sum of each row of a formula.
    RowSum,
    /// `rsqrt(x)` gives `1 / sqrt(x)` for each element of a formula.
    Rsqrt,
    /// `sqrt(x)` gives the square root of each element of a formula.
    Sqrt,
    /// `uniform(lists)` tests whether all the lists have the same length.
    Uniform,
    /// `zip(a, b)` pairs the items of two lists of the same length.
    Zip,
}

/// What a name refers to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Binding {
    #[default]
    Unresolved,
    /// A variable or parameter, identified by its slot in the frame of the current call.
    Local(u32),
    Predefined(Predefined),
    Builtin(Builtin),
    /// A type, as the function that rounds to it.
    Cast(Element),
    /// The declaration at this position in the header of the algorithm's collective.
    Declared(u32),
    Item(ItemId),
    /// A standard collective. It can be named only after the colon in an algorithm's header.
    Standard(Kind),
}

#[derive(Debug)]
pub struct Name {
    pub text: Box<str>,
    pub span: Span,
    pub binding: Binding,
}

impl Name {
    /// The slot of the variable that this name declares or sets.
    pub fn slot(&self) -> u32 {
        let Binding::Local(slot) = self.binding else { unreachable!("declared names are local") };
        slot
    }
}

/// A definition at the top level of a file: an algorithm, a collective, a function or a constant.
#[derive(Debug)]
pub struct Item {
    pub name: Name,
    pub kind: ItemKind,
    pub parameters: Vec<Parameter>,
    pub body: Vec<Statement>,
    /// The number of slots in a call's frame, which is the most variables that are in scope at
    /// once.
    pub locals: u32,
}

#[derive(Debug)]
pub enum ItemKind {
    Algorithm {
        collective: Name,
        arguments: Vec<Argument>,
    },
    Collective(Vec<Declaration>),
    Function,
    /// A constant, whose body is one `return` statement. Naming the constant calls it.
    Constant,
}

impl ItemKind {
    /// Whether this is an algorithm whose header has `lossy = true`.
    pub fn is_lossy(&self) -> bool {
        let Self::Algorithm { arguments, .. } = self else { return false };
        arguments.iter().any(|Argument { name, value }| {
            name.as_ref().is_some_and(|name| &*name.text == "lossy")
                && matches!(value.kind, ExprKind::Boolean(true))
        })
    }

    /// Whether the item is an algorithm, or a collective, which is its own default algorithm.
    pub fn is_runnable(&self) -> bool {
        matches!(self, Self::Algorithm { .. } | Self::Collective(_))
    }
}

/// An operand or an argument in the header of a collective.
#[derive(Debug)]
pub struct Declaration {
    pub name: Name,
    pub element: Element,
    pub role: Role,
}

#[derive(Debug)]
pub enum Role {
    Operand { parts: Expr, is_output: bool, layout: Layout, is_same: bool },
    Row,
    Scalar { default: Option<f32> },
}

#[derive(Debug)]
pub struct Parameter {
    pub name: Name,
    pub default: Option<Expr>,
    pub choices: Option<Expr>,
}

#[derive(Debug)]
pub struct Argument {
    pub name: Option<Name>,
    pub value: Expr,
}

#[derive(Debug)]
pub struct Statement {
    pub kind: StatementKind,
    pub span: Span,
}

#[derive(Debug)]
pub enum StatementKind {
    Let(Pattern, Expr),
    For(Pattern, Expr, Vec<Statement>),
    /// Each condition with its block, and then the `else` block.
    If(Vec<(Expr, Vec<Statement>)>, Vec<Statement>),
    Block(Vec<Statement>),
    Step(Vec<Statement>),
    Hinted(Vec<Hint>, Box<Statement>),
    Scratch(Name, Expr, Option<Element>),
    Require(Expr, String),
    Return(Expr),
    Assign(Expr, Expr),
    Evaluate(Expr),
}

#[derive(Debug)]
pub enum Hint {
    On(Expr),
    Lane(Expr),
    Via(Name),
}

#[derive(Debug)]
pub enum Pattern {
    Name(Name),
    Tuple(Vec<Pattern>, Span),
}

impl Pattern {
    /// The variables that the pattern declares, from left to right.
    pub fn names(&self) -> Vec<&Name> {
        match self {
            Self::Name(name) => vec![name],
            Self::Tuple(parts, _) => parts.iter().flat_map(Self::names).collect(),
        }
    }
}

#[derive(Debug)]
pub struct Expr {
    pub kind: ExprKind,
    pub span: Span,
}

#[derive(Debug)]
pub enum ExprKind {
    Integer(i64),
    /// A number with a fraction or an exponent, which only a formula can use.
    Decimal(f32),
    Boolean(bool),
    /// A text in quotes, which only `print` takes.
    Text(Box<str>),
    Name(Name),
    List(Vec<Expr>),
    Comprehension(Box<Expr>, Vec<Clause>),
    Negate(Box<Expr>),
    Not(Box<Expr>),
    Binary(Operator, Box<[Expr; 2]>),
    /// An `if` expression: each condition with its value, and then the `else` value.
    Choice(Vec<(Expr, Expr)>, Box<Expr>),
    Index(Box<[Expr; 2]>),
    Slice {
        of: Box<Expr>,
        start: Option<Box<Expr>>,
        end: Option<Box<Expr>>,
    },
    Call(Box<Expr>, Vec<Argument>),
}

impl Expr {
    /// Returns the variable in an expression of the form `variable[a][b]...`.
    pub fn indexed_variable(&self) -> Option<&Name> {
        let ExprKind::Index(pair) = &self.kind else { return None };
        match &pair[0].kind {
            ExprKind::Name(name @ Name { binding: Binding::Local(_), .. }) => Some(name),
            _ => pair[0].indexed_variable(),
        }
    }
}

#[derive(Debug)]
pub struct Clause {
    pub pattern: Pattern,
    pub list: Expr,
    pub condition: Option<Expr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
pub enum Operator {
    #[strum(serialize = "or")]
    Or,
    #[strum(serialize = "and")]
    And,
    #[strum(serialize = "==")]
    Equal,
    #[strum(serialize = "!=")]
    NotEqual,
    #[strum(serialize = "<")]
    Less,
    #[strum(serialize = "<=")]
    AtMost,
    #[strum(serialize = ">")]
    Greater,
    #[strum(serialize = ">=")]
    AtLeast,
    #[strum(serialize = "in")]
    In,
    #[strum(serialize = "..")]
    Range,
    #[strum(serialize = "|")]
    BitOr,
    #[strum(serialize = "^")]
    BitXor,
    #[strum(serialize = "&")]
    BitAnd,
    #[strum(serialize = "<<")]
    ShiftLeft,
    #[strum(serialize = ">>")]
    ShiftRight,
    #[strum(serialize = "+")]
    Add,
    #[strum(serialize = "-")]
    Subtract,
    #[strum(serialize = "*")]
    Multiply,
    #[strum(serialize = "/")]
    Divide,
    #[strum(serialize = "%")]
    Remainder,
    #[strum(serialize = "**")]
    Power,
}

impl Operator {
    /// How tightly `not` binds, on the scale of [`Operator::precedence`].
    pub const NOT: u8 = 3;
    /// How tightly a leading `-` binds.
    pub const NEGATE: u8 = 12;

    pub fn precedence(self) -> u8 {
        use Operator::*;
        match self {
            Or => 1,
            And => 2,
            Equal | NotEqual | Less | AtMost | Greater | AtLeast | In => 4,
            Range => 5,
            BitOr => 6,
            BitXor => 7,
            BitAnd => 8,
            ShiftLeft | ShiftRight => 9,
            Add | Subtract => 10,
            Multiply | Divide | Remainder => 11,
            Power => 13,
        }
    }
}
