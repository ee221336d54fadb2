// The limits of the Jinja engine. tests/oracles compares its results with Python's Jinja.

#include "data/jinja/template.h"
#include "support/messages.h"

namespace bevatron::test {
namespace {

std::string rendering_error(const std::string& source) {
  return error_of([&] { jinja::Template(source).render({}, 0, 0); });
}

std::string times(std::string_view text, int count) {
  std::string all;
  for (int done = 0; done < count; ++done) all += text;
  return all;
}

TEST(Jinja, EndlessWorkIsRefused) {
  const std::string loop = "{% set n = namespace(v=[1], s='ab') %}{% for i in range(100) %}";
  for (const std::string& source : std::initializer_list<std::string>{
           "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
           "{{ 'a' * 10 ** 18 }}", "{{ [1] * 10 ** 18 }}", "{{ '' * 10 ** 18 }}",
           loop + "{% set n.s = n.s ~ n.s %}{% endfor %}",
           loop + "{% set n.s = n.s.replace('', n.s) %}{% endfor %}",
           loop + "{% set n.v = [n.v, n.v] %}{% endfor %}{{ n.v }}",
           loop + "{% set n.v = [n.v, n.v] %}{% endfor %}{{ n.v | tojson }}",
           loop + "{% set n.v = [n.v, n.v] %}{% endfor %}{{ n.v == n.v }}",
           "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}"}) {
    EXPECT_TRUE(mentions(rendering_error(source), {"line 1", "steps"})) << source;
  }
  EXPECT_TRUE(mentions(rendering_error("{{ ('a' * 1000) * 5000 }}"), {"writes more than"}));
  EXPECT_TRUE(
      mentions(rendering_error(std::string((1 << 20) + 1, 'a')), {"more than 1,048,576 bytes"}));
}

TEST(Jinja, EndlessDepthIsRefused) {
  for (const std::string& source : std::initializer_list<std::string>{
           "{{ " + times("(", 9999) + times(")", 9999) + " }}",
           "{{ " + times("not ", 9999) + "a }}", "{{ " + times("-", 9999) + "1 }}",
           "{{ a" + times(".b", 9999) + " }}", "{{ a" + times("|d", 9999) + " }}",
           "{{ a" + times(" if b", 9999) + " }}", times("{% if a %}", 9999),
           "{% set " + times("(", 9999) + times(")", 9999) + " %}",
           "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
           "{% set v = [] %}" + times("{% set v = [v] %}", 999)}) {
    EXPECT_TRUE(mentions(rendering_error(source), {"more than", "deep"})) << source.substr(0, 40);
  }
}

TEST(Jinja, WhatItCannotRunIsNamed) {
  for (const auto& [source, name] : std::initializer_list<std::pair<std::string, std::string_view>>{
           {"\n{% include 'other.jinja' %}", "'include'"},
           {"\n{% import 'other.jinja' as o %}", "'import'"},
           {"\n{% extends 'other.jinja' %}", "'extends'"},
           {"\n{{ [1] | random }}", "'random'"},
           {"\n{{ 'a'.zfill(3) }}", "zfill"},
           {"\n{{ 2 ** 64 }}", "64 bits"},
           {"\n{% for a in [] recursive %}{% endfor %}", "recursive"}}) {
    EXPECT_TRUE(mentions(rendering_error(source), {"line 2", "cannot run", name}));
  }
}

}  // namespace
}  // namespace bevatron::test
