# Written by raydecode, version 1.
{
 "configs": [
  {
   "config_name": "default",
   "data_files": "part-*",
   "description": "Extraction 9031a1a40c19"
  }
 ]
}