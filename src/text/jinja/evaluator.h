#pragma once

#include "text/jinja/syntax.h"
#include "text/jinja/template.h"

namespace bellows::jinja {

/// Throws TemplateError.
MarkedText run(const Program& program, const Variables& variables);

}  // namespace bellows::jinja
