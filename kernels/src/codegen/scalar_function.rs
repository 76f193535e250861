//! Generates the code of a scalar function. Integers are signed here, and wrap through unsigned
//! casts.

use std::fmt::{self, Write};
use std::sync::Arc;

use einsmith_ir::DType;
use einsmith_ir::numerics::{
    F64_STICKY_MASK, FloatFormat, I64_STICKY_MASK, NORMAL_TAIL_F32, NORMAL_TAIL_F64, NormalTail,
};
use einsmith_ir::scalar::{
    Binary, Combiner, OUTPUT, ScalarFunction, ScalarNode, ScalarOp, Unary, encode_constant,
};
use itertools::Itertools;
use smallvec::SmallVec;

use super::types::get_type_name;

/// How a thread accesses an operand along the innermost loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Access {
    /// Contiguous and aligned.
    Vector,
    /// With stride zero.
    Broadcast,
    Strided,
}

/// A scalar function, and everything else that its generated code depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ScalarFunctionCode {
    pub function: Arc<ScalarFunction>,
    pub operands: SmallVec<(Option<DType>, Access), 6>,
    /// Whether values loaded in one pass stay in registers for the next.
    pub retains_inputs: bool,
    /// The operand that the kernel has in registers, and does not load.
    pub register_operand: Option<usize>,
}

fn get_scalar_type_name(dtype: DType) -> &'static str {
    match dtype {
        DType::I32 => "int",
        DType::I64 => "long long",
        other => get_type_name(other),
    }
}

/// The C library's function for `dtype`.
fn format_math_function(name: &str, dtype: DType) -> String {
    format!("{name}{}", if dtype == DType::F32 { "f" } else { "" })
}

/// `value` as a `dtype`, with no decimal rounding.
fn format_literal(value: f64, dtype: DType) -> String {
    format!("from_bits<{}>({}ull)", get_scalar_type_name(dtype), encode_constant(value, dtype))
}

/// The arguments of `gelu` after the first.
fn format_normal_tail<T: Copy + Into<f64>, const P: usize, const Q: usize>(
    tail: &NormalTail<T, P, Q>,
    dtype: DType,
) -> String {
    let literal = |&value: &T| format_literal(value.into(), dtype);
    let [numerator, denominator] = [&tail.numerator[..], &tail.denominator[..]].map(|values| {
        let (name, count) = (get_scalar_type_name(dtype), values.len());
        format!("Array<{name}, {count}>{{{{{}}}}}", values.iter().map(literal).format(", "))
    });
    format!("{}, {numerator}, {denominator}", literal(&tail.limit))
}

/// [`Combiner::term_map`] of `a`. The compiler may fuse its last multiplication with the addition.
fn format_term(combiner: Combiner, dtype: DType, a: String) -> String {
    let (factor, is_squared) = combiner.term_map();
    let scaled =
        if factor == 1.0 { a } else { format!("({a} * {})", format_literal(factor, dtype)) };
    if is_squared { format!("{scaled} * {scaled}") } else { scaled }
}

fn format_unary(function: Unary, dtype: DType, a: &str) -> String {
    let name = match function {
        Unary::Negate => "negate".into(),
        Unary::Abs => "absolute".into(),
        Unary::Round(narrow) => get_scalar_type_name(narrow).into(),
        Unary::Sqrt => format_math_function("sqrt", dtype),
        Unary::Exp => format_math_function("exp", dtype),
        Unary::Ln => format_math_function("log", dtype),
        Unary::Tanh => format_math_function("tanh", dtype),
        Unary::Erf => format_math_function("erf", dtype),
        Unary::Sin => format_math_function("sin", dtype),
        Unary::Cos => format_math_function("cos", dtype),
        Unary::Sigmoid => "sigmoid".into(),
        Unary::NormalizingScale => "normalizing_scale".into(),
        Unary::RoundToOdd => {
            let mask = if dtype == DType::I64 { I64_STICKY_MASK } else { F64_STICKY_MASK };
            return format!("round_to_odd({a}, {mask}ull)");
        }
        Unary::Gelu { is_16_bit } => {
            let tail = match dtype {
                DType::F64 => format_normal_tail(&NORMAL_TAIL_F64, dtype),
                _ => format_normal_tail(&NORMAL_TAIL_F32, dtype),
            };
            return format!("gelu<{is_16_bit}>({a}, {tail})");
        }
    };
    format!("{name}({a})")
}

fn format_binary(function: Binary, dtype: DType, a: &str, b: &str) -> String {
    let call = |name: &str| format!("{name}({a}, {b})");
    match function {
        Binary::Add => call("plus"),
        Binary::Subtract => call("minus"),
        // Each pass must find the same value, which fusing with a sum could change.
        Binary::Multiply => call("rounded_product"),
        Binary::Maximum => call("maximum"),
        Binary::Minimum => call("minimum"),
        Binary::Less => format!("{a} < {b}"),
        Binary::LessOrEqual => format!("{a} <= {b}"),
        Binary::Equal => format!("{a} == {b}"),
        Binary::NotEqual => format!("{a} != {b}"),
        Binary::Divide => format!("{a} / {b}"),
        Binary::Power => call(&format_math_function("pow", dtype)),
        Binary::Hypot => call(&format_math_function("hypot", dtype)),
        Binary::Atan2 => call(&format_math_function("atan2", dtype)),
        Binary::RangeScale => {
            let limits =
                FloatFormat::of(dtype).range_limits().map(|limit| format_literal(limit, dtype));
            format!("range_scale({a}, {b}, {})", limits.join(", "))
        }
        Binary::RandomBits => call("random_bits"),
    }
}

impl ScalarFunctionCode {
    fn get_stored_dtype(&self, operand: usize) -> DType {
        self.operands[operand].0.expect("only an iota operand has no dtype")
    }

    /// The member access for `component` of an element.
    fn get_component_member(&self, operand: usize, component: usize) -> &'static str {
        if self.get_stored_dtype(operand).is_complex() { [".re", ".im"][component] } else { "" }
    }

    fn format_fragment_type(&self, operand: usize) -> String {
        let access = match self.operands[operand].1 {
            Access::Vector => "VECTOR",
            Access::Broadcast => "BROADCAST",
            Access::Strided => "STRIDED",
        };
        format!(
            "Elements<{operand}, {}, {access}>",
            get_scalar_type_name(self.get_stored_dtype(operand))
        )
    }

    /// The value of node `id`, from those of its arguments.
    fn format_value(&self, id: usize) -> String {
        let ScalarNode { dtype, op: source, arguments, .. } = &self.function.nodes[id];
        let ([a, b, c], name) = (
            [0, 1, 2].map(|i| format!("v{}", arguments.get(i).unwrap_or(&0))),
            get_scalar_type_name(*dtype),
        );
        match *source {
            ScalarOp::Load(operand, component) => {
                format!(
                    "inputs.x{operand}[element]{}",
                    self.get_component_member(operand, component)
                )
            }
            ScalarOp::Gather(operand, component) => {
                let (stored, member) = (
                    get_scalar_type_name(self.get_stored_dtype(operand)),
                    self.get_component_member(operand, component),
                );
                format!(
                    "buffer<{stored}>(p, {operand})[compute_element_offset(p, offsets, {operand}, element) + {a}]{member}"
                )
            }
            ScalarOp::Iota(operand) => {
                format!("compute_element_offset(p, offsets, {operand}, element)")
            }
            ScalarOp::Scalar(index) => format!("scalar<{name}>(p, {index})"),
            ScalarOp::Literal(bits) => format!("from_bits<{name}>({bits}ull)"),
            ScalarOp::Unary(function) => format_unary(function, *dtype, &a),
            ScalarOp::Binary(function) => format_binary(function, *dtype, &a, &b),
            ScalarOp::Select => format!("{a} != 0 ? {b} : {c}"),
            ScalarOp::Cast => {
                let from = &self.function.nodes[arguments[0]];
                let may_overflow =
                    dtype.is_integer() && !from.dtype.is_integer() && !from.is_flag();
                if may_overflow { format!("saturating_cast<{name}>({a})") } else { a }
            }
            ScalarOp::Reduce(_) => format!("reductions.t{id}[element]"),
        }
    }

    /// The operands that `pass` reads.
    fn list_loads(&self, pass: usize) -> impl Iterator<Item = usize> {
        let sources =
            self.function.list_pass_nodes(pass).into_iter().map(|id| self.function.nodes[id].op);
        sources.filter_map(|source| match source {
            ScalarOp::Load(operand, _) => Some(operand),
            _ => None,
        })
    }

    /// The first pass that computes node `id`, if it is expensive and a later pass can reuse it.
    fn find_caching_pass(&self, id: usize) -> Option<usize> {
        let function = &*self.function;
        let is_costly = matches!(function.nodes[id].op, ScalarOp::Unary(Unary::Exp));
        let passes =
            (0..=function.count_reduction_passes()).filter(|_| self.retains_inputs && is_costly);
        let (first, _) =
            passes.filter(|&pass| function.list_pass_nodes(pass).contains(&id)).next_tuple()?;
        Some(first)
    }

    pub(super) fn write(&self, out: &mut String) -> fmt::Result {
        let (function, passes) = (&*self.function, 0..=self.function.count_reduction_passes());
        writeln!(out, "using Output = {};\nstruct Inputs {{", self.format_fragment_type(OUTPUT))?;
        for operand in passes.clone().flat_map(|pass| self.list_loads(pass)).unique() {
            writeln!(out, "  {} x{operand};", self.format_fragment_type(operand))?;
        }
        for id in (0..function.nodes.len()).filter(|&id| self.find_caching_pass(id).is_some()) {
            writeln!(out, "  {} v{id}[WIDTH];", get_scalar_type_name(function.nodes[id].dtype))?;
        }
        writeln!(out, "}};")?;
        if let Some(operand) = self.register_operand {
            let name = get_scalar_type_name(self.get_stored_dtype(operand));
            writeln!(
                out,
                "DEVICE {name}& get_register_operand(Inputs& inputs) {{ return inputs.x{operand}[0]; }}"
            )?;
        }
        writeln!(out, "struct Reductions {{")?;
        let reductions = passes.clone().flat_map(|pass| function.list_reductions(pass));
        for (number, (id, combiner)) in reductions.enumerate() {
            let (dtype, name) =
                (function.nodes[id].dtype, get_scalar_type_name(function.nodes[id].dtype));
            let (identity, combined) =
                (combiner.identity(dtype), format_binary(combiner.function(), dtype, "a", "b"));
            writeln!(out, "  struct Combiner{id} {{")?;
            writeln!(
                out,
                "    static DEVICE {name} identity() {{ return from_bits<{name}>({identity}ull); }}"
            )?;
            writeln!(
                out,
                "    static DEVICE {name} combine({name} a, {name} b) {{ return {combined}; }}"
            )?;
            writeln!(out, "  }};\n  Reduction<{number}, {name}, Combiner{id}> t{id};")?;
        }
        writeln!(out, "}};")?;

        let mut write_function = |signature: &str, body: &dyn Fn(usize) -> Vec<String>| {
            writeln!(out, "{signature} {{")?;
            for pass in passes.clone() {
                writeln!(out, "  if constexpr (PASS == {pass}) {{")?;
                body(pass).iter().try_for_each(|line| writeln!(out, "    {line};"))?;
                writeln!(out, "  }}")?;
            }
            writeln!(out, "}}")
        };
        write_function(
            "template <int PASS> DEVICE void load(const Arguments& p, const Offsets& offsets, Inputs& inputs)",
            &|pass| {
                let loaded = (0..pass)
                    .filter(|_| self.retains_inputs)
                    .flat_map(|pass| self.list_loads(pass))
                    .chain(self.register_operand)
                    .collect_vec();
                let missing =
                    self.list_loads(pass).unique().filter(|operand| !loaded.contains(operand));
                missing.map(|operand| format!("inputs.x{operand}.load(p, offsets)")).collect()
            },
        )?;
        write_function(
            "template <int PASS, class Visit> DEVICE void for_each_reduction(Reductions& reductions, Visit visit)",
            &|pass| {
                function
                    .list_reductions(pass)
                    .map(|(id, _)| format!("visit(reductions.t{id})"))
                    .collect()
            },
        )?;
        let signature = "template <int PASS> DEVICE void evaluate(const Arguments& p, const Offsets& offsets,\n    \
            Inputs& inputs, int element, Reductions& reductions, Output& output)";
        write_function(signature, &|pass| self.format_statements(pass))
    }

    fn format_statements(&self, pass: usize) -> Vec<String> {
        let function = &*self.function;
        let values = function.list_pass_nodes(pass).into_iter().map(|id| {
            let value = match self.find_caching_pass(id) {
                Some(first) if first < pass => format!("inputs.v{id}[element]"),
                Some(_) => format!("inputs.v{id}[element] = {}", self.format_value(id)),
                None => self.format_value(id),
            };
            format!("const {} v{id} = {value}", get_scalar_type_name(function.nodes[id].dtype))
        });
        let terms = function.list_reductions(pass).map(|(id, combiner)| {
            let ScalarNode { dtype, arguments, .. } = &function.nodes[id];
            let term = format_term(combiner, *dtype, format!("v{}", arguments[0]));
            format!("reductions.t{id}.add(element, {term})")
        });
        let results = function
            .results
            .iter()
            .enumerate()
            .filter(|_| pass == function.count_reduction_passes());
        let results = results.map(|(component, id)| {
            format!("output[element]{} = v{id}", self.get_component_member(OUTPUT, component))
        });
        values.chain(terms).chain(results).collect()
    }
}
