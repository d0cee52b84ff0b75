"""Tests the installed wheel. SAXPY_BACKEND is the expected backend."""

import os
import unittest
from array import array

import saxpy


def run_saxpy(a: float, x: "array[float]", y: "array[float]") -> "array[float]":
    return array("f", saxpy.run(a, x.tobytes(), y.tobytes()))


class SaxpyTest(unittest.TestCase):
    def test_backend_matches_environment(self) -> None:
        self.assertEqual(saxpy.backend(), os.environ["SAXPY_BACKEND"])

    def test_result_is_correct_at_block_boundaries(self) -> None:
        for count in (0, 1, 255, 256, 257, 100_000):
            with self.subTest(count=count):
                x, y = array("f", range(count)), array("f", [0.5] * count)
                self.assertEqual(
                    run_saxpy(2, x, y), array("f", (2 * i + 0.5 for i in range(count)))
                )

    def test_unequal_lengths_raise_value_error(self) -> None:
        with self.assertRaises(ValueError):
            run_saxpy(1, array("f", [1]), array("f", [1, 2]))
