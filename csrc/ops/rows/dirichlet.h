// The Dirichlet's draw, log-prob and KL, each as one autograd node. They have no loop of their own:
// they chain the Gamma's maps, as torchreparam/_ops/formulas/dirichlet.py does node by node.
#pragma once

#include <ATen/ops/_log_softmax_backward_data.h>
#include <ATen/ops/scalar_tensor.h>

#include "ops/gamma.h"
#include "ops/map/autograd.h"

namespace torchreparam::ops {

// One of the Gamma's ops, with no node. A summed output is summed over the classes.
class GammaStep {
 public:
  GammaStep(const char* op, Tensors arguments, const Forms& forms, IntArrayRef shape,
            at::ScalarType dtype)
      : arguments_(std::move(arguments)), call_(op_named(op), arguments_, forms, shape, dtype, 1) {}

  Tensors outputs() const {
    Launch launch;
    Tensor none;
    const Tensors found = call_.add_forward(launch, arguments_, none, 0, false, false);
    launch.run();
    return found;
  }

  // Bit i of `needed` asks for argument i's. An element whose upstream gradient
  // is 0 gives 0, whatever it holds.
  Tensors gradients(Needed needed, at::TensorList upstream) const {
    Launch launch;
    const Tensors found = call_.add_backward(launch, arguments_, needed, upstream, {}, 0);
    launch.run();
    return found;
  }

 private:
  Tensors arguments_;
  Call call_;
};

inline Tensor masked_product(const Tensor& gradient, const Tensor& factor) {
  return gradient.mul(factor).masked_fill_(gradient.eq(0), 0);
}

// A Dirichlet's parameter, in a working dtype, and each row's sum, which is a constant.
struct Concentrations {
  using Given = std::tuple<Tensor, Forms::value_type, Tensor>;

  Tensor raw;
  Forms::value_type form;
  Tensor total;

  static Concentrations checked(const Given& given) {
    const auto& [raw, form, total] = given;
    check_is_working(raw, "concentration");
    TORCH_CHECK_VALUE(raw.dim() > 0, "concentration must have a dimension of classes");
    const Concentrations own{raw, form, total};
    own.check_beside(total, "total");
    TORCH_CHECK(total.dim() == raw.dim() && total.size(-1) == 1 && own.batch(total) == batch(raw),
                "total must have one number for each row");
    return own;
  }

  void check_beside(const Tensor& tensor, const char* name) const {
    check_ordinary(tensor);
    TORCH_CHECK_TYPE(tensor.scalar_type() == dtype(), name, " must be of ", dtype());
  }

  void check_rows(const Tensor& tensor, const char* name) const {
    check_beside(tensor, name);
    TORCH_CHECK(tensor.dim() > 0 && tensor.size(-1) == raw.size(-1), name, " must have ",
                raw.size(-1), " classes");
  }

  static IntArrayRef batch(const Tensor& rows) { return rows.sizes().slice(0, rows.dim() - 1); }
  at::ScalarType dtype() const { return raw.scalar_type(); }
  Tensor number(double value) const { return at::scalar_tensor(value, dtype()); }

  // The log-prob of the Gammas' sum, which is 1. An upstream gradient may have more rows.
  GammaStep density_of_sum(const Tensor& upstream = {}) const {
    Shape shape(upstream.defined() ? upstream.sizes() : IntArrayRef());
    shape.push_back(1);
    return {"gamma_log_prob", {number(1), total, total}, {}, shape, dtype()};
  }

  // Takes the gradient of that log-prob off `of_total`, in place.
  Tensor without_sum(const Tensor& of_total, const Tensor& upstream) const {
    const Tensors found = density_of_sum(upstream).gradients(0b110, upstream);
    return of_total.sub_(found[1].add_(found[2]));
  }

  // Adds the total's gradient to `of_raw`, in place. With a form it goes by the shares a / total,
  // which are what `gamma_rsample` gives for a latent of 0.
  Tensor gradient(const Tensor& of_raw, const Tensor& of_total) const {
    if (!form) return of_raw.add_(of_total);
    const GammaStep shares("gamma_rsample", {raw, total, number(0)}, {form}, {}, dtype());
    return of_raw.add_(shares.gradients(0b001, masked_product(of_total, total))[0]);
  }
};

// A draw from the Gammas' latents `t`, with its log-prob or without.
struct DirichletDraw {
  Concentrations of;
  at::ScalarType dtype;
  Tensor t, logs, sum;
  Tensor places;  // log(x / mean), if the draw is scored

  GammaStep value() const { return {"gamma_rsample", {of.number(1), sum, logs}, {}, {}, dtype}; }

  GammaStep density() const {
    return {"gamma_rsample_and_log_prob", {of.raw, of.total, places}, {of.form}, {}, of.dtype()};
  }

  // One of the upstream gradients may be undefined.
  Tensor gradient(const Tensor& of_value, const Tensor& of_log_prob, bool is_pathwise) const {
    Tensors direct;
    Tensor of_logs, of_raw, of_log_mean;
    if (of_value.defined()) of_logs = value().gradients(0b100, of_value)[2];
    if (of_log_prob.defined()) {
      direct = density().gradients(0b111, {Tensor(), of_log_prob});
      of_logs = of_logs.defined() ? of_logs.add_(direct[2]) : direct[2];
      of_raw = direct[0];
    }
    const auto add = [&](const Tensor& term) {
      of_raw = of_raw.defined() ? of_raw.add_(term) : term;
    };
    if (is_pathwise) {
      // A row that is left out may hold NaN, and must keep its zeros.
      of_log_mean = at::_log_softmax_backward_data(of_logs, logs.nan_to_num(), -1, of.dtype());
      const GammaStep follow("gamma_follow", {of.raw, t}, {of.form}, {}, of.dtype());
      add(follow.gradients(0b01, of_log_mean)[0]);
    }
    const bool is_scored = !direct.empty();
    if (is_scored) of_log_mean = is_pathwise ? of_log_mean.sub_(direct[2]) : direct[2].neg_();
    const GammaStep log_mean("gamma_log_rsample", {of.raw, of.total, t}, {of.form}, {}, of.dtype());
    const Tensors by_mean = log_mean.gradients(is_scored ? 0b011 : 0b001, of_log_mean);
    add(by_mean[0]);
    if (!is_scored) return of_raw;
    return of.gradient(of_raw, of.without_sum(direct[1].add_(by_mean[1]), of_log_prob));
  }
};

struct DirichletLogProb {
  Concentrations of;
  Tensor value;
  Tensor excess;  // of each row's sum over 1

  GammaStep terms() const {
    return {"gamma_log_prob", {value, of.raw, of.total}, {{}, of.form}, {}, of.dtype()};
  }

  // Of the concentrations, and of the value.
  variable_list gradients(const Tensor& upstream, const std::vector<bool>& needed) const {
    const Tensors found = terms().gradients(needed[0] * 0b110 + needed[1], upstream);
    const Tensor by_row = upstream.unsqueeze(-1);
    variable_list result(2);
    if (needed[0]) {
      found[2].add_(masked_product(by_row, excess).sum_to_size(of.total.sizes()));
      result[0] = of.gradient(found[1], of.without_sum(found[2], upstream));
    }
    if (needed[1]) result[1] = found[0].add_(masked_product(by_row, of.total));
    return result;
  }
};

struct DirichletKl {
  Concentrations p, q;

  GammaStep terms() const {
    return {"gamma_kl", {p.raw, p.total, q.raw, q.total}, {p.form, {}, q.form}, {}, p.dtype()};
  }

  GammaStep of_sums() const {
    return {"gamma_kl", {p.total, p.total, q.total, q.total}, {}, {}, p.dtype()};
  }

  variable_list gradients(const Tensor& upstream, const std::vector<bool>& needed) const {
    const Needed both = needed[0] * 0b0011 + needed[1] * 0b1100;
    const Tensors found = terms().gradients(both, upstream);
    const Tensors less = of_sums().gradients(both, upstream);
    const auto side = [&](const Concentrations& of, int at) {
      return of.gradient(found[at], found[at + 1].sub_(less[at].add_(less[at + 1])));
    };
    return {needed[0] ? side(p, 0) : Tensor(), needed[1] ? side(q, 2) : Tensor()};
  }
};

// One type of node for all three, since each type lengthens the build.
struct Dirichlet : torch::autograd::Function<Dirichlet> {
  enum Method { kSample, kRsample, kLogProb, kKl };

  // The loops have run by now. `saved` starts with the arguments.
  struct Made {
    Method method;
    Forms forms;
    variable_list outputs, saved;
    at::ScalarType dtype = at::kFloat;
    double rounding = 0;
  };

  // Gives the outputs a node, if one of the first `count` tensors that are saved needs it.
  static void tie(Made& made, size_t count) {
    const variable_list arguments(made.saved.begin(), made.saved.begin() + count);
    if (!at::GradMode::is_enabled() || !any_requires_grad(arguments)) return;
    if (!made.outputs.empty()) fill_gradients_for_hooks(apply(at::TensorList(arguments), &made));
  }

  static variable_list forward(AutogradContext* context, at::TensorList arguments, Made* made) {
    // Numbers travel as a tensor, for the reason that `Elementwise` gives.
    c10::SmallVector<double, 12> numbers{double(made->method), double(made->dtype), made->rounding};
    for (const Forms::value_type& form : made->forms) {
      const auto [kind, factor, low, high] = form.value_or(std::tuple(math::Form::kPlain, 0, 0, 0));
      numbers.append({double(kind), factor, low, high});
    }
    const Tensor plan = at::detail::empty_cpu({int64_t(numbers.size())}, at::kDouble);
    std::copy(numbers.begin(), numbers.end(), plan.data_ptr<double>());
    context->saved_data["plan"] = plan;
    for (size_t i = 0; i < arguments.size(); ++i) made->saved[i] = savable(arguments[i]);
    context->save_for_backward(std::move(made->saved));
    context->set_materialize_grads(false);
    return std::move(made->outputs);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const Made made = restored(context);
    const size_t count = made.method >= kLogProb ? 2 : 1;
    std::vector<bool> needed(count);
    for (size_t i = 0; i < count; ++i) needed[i] = context->needs_input_grad(i);
    variable_list result;
    if (gradients.front().defined() || gradients.back().defined()) {
      const OnDevice on_device(made.saved);
      result = kernels_serve_backward(gradients, made.saved) ? by_kernels(made, needed, gradients)
                                                             : by_formula(made, needed, gradients);
    }
    result.resize(count + 1);  // and nothing for what was made
    return result;
  }

 private:
  static Made restored(AutogradContext* context) {
    const Tensor plan = context->saved_data["plan"].toTensor();
    const double* const numbers = plan.const_data_ptr<double>();
    Made made{Method(numbers[0]),         {},        {}, context->get_saved_variables(),
              at::ScalarType(numbers[1]), numbers[2]};
    for (const double* form = numbers + 3; form != numbers + plan.numel(); form += 4) {
      auto& own = made.forms.emplace_back();
      if (int(form[0]) != math::Form::kPlain) own.emplace(form[0], form[1], form[2], form[3]);
    }
    return made;
  }

  static variable_list by_kernels(const Made& made, const std::vector<bool>& needed,
                                  const variable_list& gradients) {
    const variable_list& saved = made.saved;
    const auto first = Concentrations::checked({saved[0], made.forms[0], saved[needed.size()]});
    if (made.method == kLogProb) {
      return DirichletLogProb{first, saved[1], saved[3]}.gradients(gradients[0], needed);
    }
    if (made.method == kKl) {
      const auto second = Concentrations::checked({saved[1], made.forms[1], saved[3]});
      return DirichletKl{first, second}.gradients(gradients[0], needed);
    }
    const DirichletDraw draw{first, made.dtype, saved[2], saved[3], saved[4], saved[5]};
    const bool is_pathwise = made.method == kRsample;
    return {draw.gradient(is_pathwise ? gradients.front() : Tensor(),
                          draw.places.defined() ? gradients.back() : Tensor(), is_pathwise)};
  }

  static variable_list by_formula(const Made& made, const std::vector<bool>& needed,
                                  const variable_list& gradients) {
    const variable_list& saved = made.saved;
    const variable_list arguments(saved.begin(), saved.begin() + needed.size());
    const auto by = [&](const char* name, const auto&... constants) {
      return differentiate(name, std::tuple(made.forms, constants...), arguments, needed,
                           gradients);
    };
    if (made.method == kLogProb) return by("dirichlet_log_prob", made.rounding);
    if (made.method == kKl) return by("dirichlet_kl");
    return by("dirichlet_draw", saved[2], made.dtype, made.method == kRsample, saved[5].defined());
  }
};

// The draw in `dtype`, and then its log-prob if it `is_scored`. `log_mean` must be
// log(concentration / total). It and `t` come with no graph, and backward knows how both move.
inline variable_list dirichlet_draw(const Concentrations::Given& given, const Tensor& log_mean,
                                    const Tensor& t, at::ScalarType dtype, bool is_pathwise,
                                    bool is_scored) {
  const OnDevice on_device(t);
  const auto of = Concentrations::checked(given);
  of.check_rows(log_mean, "log_mean");
  of.check_rows(t, "t");
  TORCH_CHECK(log_mean.sizes() == of.raw.sizes() && broadcasts_to(of.raw.sizes(), t.sizes()),
              "log_mean must have the shape of concentration, which must broadcast to that of t");
  DirichletDraw draw{of, dtype, t};
  variable_list results;
  {
    const at::NoGradGuard no_grad;
    draw.logs = log_mean.add(t).log_softmax(-1);
    draw.sum = draw.logs.exp().sum(-1, true);
    results.push_back(draw.value().outputs()[0]);
    if (is_scored) {
      draw.places = draw.logs.sub(log_mean);
      results.push_back(draw.density().outputs()[1].sub_(of.density_of_sum().outputs()[0]));
    }
  }
  Dirichlet::Made made{is_pathwise ? Dirichlet::kRsample : Dirichlet::kSample,
                       {of.form},
                       {results.begin() + !is_pathwise, results.end()},
                       {of.raw, of.total, t, draw.logs, draw.sum, draw.places},
                       dtype};
  Dirichlet::tie(made, 1);
  return results;
}

// A row of `value` whose sum is within `rounding` of 1 is on the simplex.
inline Tensor dirichlet_log_prob(const Concentrations::Given& given, const Tensor& value,
                                 double rounding) {
  const OnDevice on_device(value);
  const auto of = Concentrations::checked(given);
  of.check_rows(value, "value");
  TORCH_CHECK(broadcasts_to(of.raw.sizes(), value.sizes()),
              "concentration must broadcast to the shape of value");
  DirichletLogProb score{of, value};
  Tensor result;
  {
    const at::NoGradGuard no_grad;
    result = score.terms().outputs()[0].sub_(of.density_of_sum().outputs()[0]);
    score.excess = value.sum(-1, true).sub_(1).hardshrink(rounding);
    result.unsqueeze(-1).addcmul_(of.total, score.excess);
  }
  Dirichlet::Made made{
      Dirichlet::kLogProb, {of.form}, {result}, {of.raw, value, of.total, score.excess},
      of.dtype(),          rounding};
  Dirichlet::tie(made, 2);
  return result;
}

inline Tensor dirichlet_kl(const Concentrations::Given& first,
                           const Concentrations::Given& second) {
  const OnDevice on_device(std::get<0>(first));
  const DirichletKl kl{Concentrations::checked(first), Concentrations::checked(second)};
  kl.p.check_rows(kl.q.raw, "q");
  Tensor result;
  {
    const at::NoGradGuard no_grad;
    result = kl.terms().outputs()[0].sub_(kl.of_sums().outputs()[0]);
  }
  Dirichlet::Made made{Dirichlet::kKl,
                       {kl.p.form, kl.q.form},
                       {result},
                       {kl.p.raw, kl.q.raw, kl.p.total, kl.q.total}};
  Dirichlet::tie(made, 2);
  return result;
}

}  // namespace torchreparam::ops
