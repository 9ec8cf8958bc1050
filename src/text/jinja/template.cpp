#include "text/jinja/template.h"

#include "text/jinja/evaluator.h"
#include "text/jinja/parser.h"

namespace bellows::jinja {

Template::Template(std::string_view source) : program_(std::make_shared<const Program>(parse(source))) {}

MarkedText Template::render(const Variables& variables) const { return run(*program_, variables); }

}  // namespace bellows::jinja
